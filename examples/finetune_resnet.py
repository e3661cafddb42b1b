"""Fine-tune a pretrained ResNet-18: a frozen backbone and a new head, here on digits."""

import argparse

import jax
import jax.numpy as jnp
import optax

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--examples", type=int, default=2000)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--size", type=int, default=64, help="the side to which images are scaled")
args = parser.parse_args()

base, base_params, buffers = fnn.models.pretrained("timm/resnet18.a1_in1k")
model = fnn.replace(base, "fc", fnn.nn.Linear(512, 10))
model = fnn.evaluating(model, "!fc")  # or the backbone's BatchNorm statistics would drift
optimizer = fnn.optim.freeze(optax.adam(3e-3), "!fc")

key = jax.random.key(0)
params, report = fnn.transfer(base_params, model.init(key), only="!fc")
print(report)
state = fnn.TrainState.create(model, optimizer, key, params=params, buffers=buffers)


def objective(model, batch):
    images, labels = batch
    images = jax.image.resize(images / 255, (len(images), args.size, args.size, 3), "linear")
    logits = model((images - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225]))
    return {
        "loss": fnn.losses.cross_entropy(logits, labels),
        "accuracy": fnn.metrics.accuracy(logits, labels),
    }


train, test = jax.tree.map(lambda array: array[: args.examples], fnn.data.mnist_sample())
data, validation = fnn.data.Batches(train, 25, shuffle=True), fnn.data.Batches(test, 50)
state, history = fnn.fit(
    model, objective, optimizer, data, epochs=args.epochs, validation=validation, state=state
)
print(f"test accuracy {history[-1]['val_accuracy']:.3f}")
