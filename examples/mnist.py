"""Train LeNet on MNIST with a hand-written loop, save it, load it, and classify an image file.

python examples/mnist.py                   # the 5,000 digits that ship with fnn
python examples/mnist.py --full            # all 60,000, downloaded once
python examples/mnist.py --image seven.png # a light digit on a dark ground
"""

import argparse
from pathlib import Path

import jax
import optax
from PIL import Image

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--full", action="store_true")
parser.add_argument("--image", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/mnist-example"))
args = parser.parse_args()


def scale(pixels):
    return pixels / 127.5 - 1


def objective(model, batch):
    images, labels = batch
    logits = model(scale(images))
    return {
        "loss": fnn.losses.cross_entropy(logits, labels),
        "accuracy": fnn.metrics.accuracy(logits, labels),
    }


train, test = fnn.data.mnist() if args.full else fnn.data.mnist_sample()
train_batches = fnn.data.Batches(train, 64, shuffle=True, seed=0)
test_batches = fnn.data.Batches(test, 250)

model, optimizer = fnn.models.LeNet(), optax.adam(1e-3)
state = fnn.TrainState.create(model, optimizer, jax.random.key(0))
step = jax.jit(fnn.make_step(model, objective, optimizer))

for epoch in range(1, args.epochs + 1):
    for batch in train_batches:
        state, _ = step(state, batch)
    metrics = fnn.evaluate(model, objective, state, test_batches)
    print(f"epoch {epoch}: test loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.2%}")

fnn.save(args.out / "lenet.safetensors", state.params)
params = fnn.load(args.out / "lenet.safetensors", like=state.params)

if args.image is None:
    args.image = args.out / "digit.png"
    Image.fromarray(test[0][0, :, :, 0]).save(args.image)
logits = model.apply(params, scale(fnn.data.read_image(args.image, (28, 28, 1))))
print(f"{args.image} shows a {logits.argmax()}")
