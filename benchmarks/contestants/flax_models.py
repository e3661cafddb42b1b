import functools

import flax
import jax
import optax
from flax import nnx

from benchmarks.contestants import optax_recipe
from benchmarks.workloads import resnet_stages

VERSION = f"{flax.__version__}, JAX {jax.__version__}"
DEVICE = optax_recipe.DEVICE


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 20, (5, 5), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(20, 50, (5, 5), padding="VALID", rngs=rngs)
        self.fc = nnx.Linear(800, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.conv1(x)), (2, 2), (2, 2))
        x = nnx.max_pool(nnx.relu(self.conv2(x)), (2, 2), (2, 2))
        return self.fc(x.reshape(len(x), -1))


def mlp(rngs):
    first, second, last = (nnx.Linear(*n, rngs=rngs) for n in [(784, 512), (512, 256), (256, 10)])
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, last)


def normed_conv(rngs, inputs, outputs, window, stride=1, groups=1):
    options = {"padding": window // 2, "feature_group_count": groups, "use_bias": False}
    conv = nnx.Conv(inputs, outputs, (window, window), stride, **options, rngs=rngs)
    return conv, nnx.BatchNorm(outputs, rngs=rngs)


def classifier(rngs, *layers, head=(64, 10)):
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), nnx.Linear(*head, rngs=rngs))


class Block(nnx.Module):
    def __init__(self, rngs, inputs, width, stride):
        first, second = (
            normed_conv(rngs, inputs, width, 3, stride),
            normed_conv(rngs, width, width, 3),
        )
        self.body = nnx.Sequential(*first, nnx.relu, *second)
        self.skip = (
            nnx.Sequential(*normed_conv(rngs, inputs, width, 1, stride)) if stride > 1 else None
        )

    def __call__(self, x):
        return nnx.relu(self.body(x) + (self.skip(x) if self.skip else x))


def resnet(rngs, large=False):
    blocks = [Block(rngs, *sizes) for stage in resnet_stages(large) for sizes in stage]
    if not large:
        return classifier(rngs, *normed_conv(rngs, 3, 16, 3), nnx.relu, *blocks)
    pool = functools.partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    stem = *normed_conv(rngs, 3, 64, 7, 2), nnx.relu, pool
    return classifier(rngs, *stem, *blocks, head=(512, 1000))


def separable(rngs):
    sizes = [(3, 64, 3), *[(64, 64, 3, 1, 64), (64, 64, 1)] * 4]
    return classifier(rngs, *(layer for s in sizes for layer in (*normed_conv(rngs, *s), nnx.relu)))


def fused_causal_attention(query, key, value, **_):
    """Flax's own never asks for cuDNN, which skips the masked half only if it is told no mask."""
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


class GPTBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(256, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 256, decode=False, rngs=rngs)
        up, down = nnx.Linear(256, 1024, rngs=rngs), nnx.Linear(1024, 256, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.LayerNorm(256, rngs=rngs), up, nnx.gelu, down)

    def __call__(self, x):
        x = x + self.attention(self.norm(x), mask=nnx.make_causal_mask(x[:1, :, 0], dtype=bool))
        return x + self.mlp(x)


class GPT(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.positions = nnx.Embed(256, 256, rngs=rngs), nnx.Embed(256, 256, rngs=rngs)
        self.body = nnx.Sequential(
            *(GPTBlock(rngs) for _ in range(4)), nnx.LayerNorm(256, rngs=rngs)
        )

    def __call__(self, x):
        x = self.tokens(x)
        return self.tokens.attend(self.body(x + self.positions.embedding[...].astype(x.dtype)))


def lstm(rngs):
    layer = nnx.RNN(nnx.OptimizedLSTMCell(256, 256, rngs=rngs), rngs=rngs)
    return nnx.Sequential(layer, lambda y: y[:, -1], nnx.Linear(256, 10, rngs=rngs))


MODELS = {
    "cnn": CNN,
    "mlp": mlp,
    "resnet": resnet,
    "resnet18": lambda rngs: resnet(rngs, large=True),
    "separable": separable,
    "gpt": GPT,
    "lstm": lstm,
    "regression": lambda rngs: nnx.Linear(13, 1, rngs=rngs),
}


def build(name, dtype):
    model = MODELS[name](nnx.Rngs(0))
    if dtype != "float32":
        model.set_attributes(dtype=jax.numpy.dtype(dtype))
        if DEVICE == "gpu":
            model.set_attributes(attention_fn=fused_causal_attention, raise_if_not_found=False)
    return model


class Contestant(optax_recipe.Looped):
    """Split once and merged under `jax.jit`, which Flax's own guide gives as its fastest form."""

    def __init__(self, name, workload, variant, data):
        graph, params, rest = nnx.split(build(name, workload.dtype), nnx.Param, ...)
        optimizer = optax_recipe.optimizer(workload)

        def loss(params, rest, x, y):
            model = nnx.merge(graph, params, rest, copy=True)
            return optax_recipe.loss(workload, model(x), y), nnx.state(model, nnx.Not(nnx.Param))

        def step(leaves, batch):
            params, rest, slots = jax.tree.unflatten(structure, leaves)
            (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(params, rest, *batch)
            updates, slots = optimizer.update(grads, slots, params)
            return jax.tree.leaves((optax.apply_updates(params, updates), rest, slots)), value

        def forward(leaves, x):
            model = nnx.merge(graph, *jax.tree.unflatten(structure, leaves)[:2], copy=True)
            model.eval()
            return model(x)

        self.state, structure = jax.tree.flatten((params, rest, optimizer.init(params)))
        super().__init__(step, forward, workload, variant, data)
