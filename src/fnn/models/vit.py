"""The vision transformer, and with it DINOv2."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn import nn
from fnn.core.declarations import param
from fnn.core.errors import ShapeError
from fnn.core.module import Module, as_layer
from fnn.init import Constant, Normal
from fnn.models import stacks
from fnn.ops.interpolation import resize
from fnn.ops.products import add_shared


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`pooler` and `mask_token` are the shapes of arrays that are kept only to be saved again."""

    variant: Literal["vit", "dinov2"]
    size: tuple[int, int]
    patch: tuple[int, int]
    channels: int
    width: int
    depth: int
    heads: int
    hidden: int
    gated: bool
    activation: Callable[[jax.Array], jax.Array]
    qkv_bias: bool
    eps: float
    dropout: float
    attention_dropout: float
    drop_path: float
    layer_scale: float | None
    classes: int
    pooler: int | None
    mask_token: tuple[int, ...] | None


class ViT(Module):
    """From images of any size, `(batch, height, width, channels)`, to a classifier's logits.

    Without a head, it gives the last hidden states: the class token's, and then the patches'.
    """

    def __init__(self, s: Settings, *, repeat: bool = False) -> None:
        self._settings, init = s, Normal(0.0, 0.02)
        self._grid = s.size[0] // s.patch[0], s.size[1] // s.patch[1]
        norm = functools.partial(nn.LayerNorm, eps=s.eps)

        def block() -> nn.AttentionBlock:
            attention = nn.MultiHeadAttention(
                s.width,
                s.heads,
                bias=s.qkv_bias,
                out_bias=True,
                dropout=s.attention_dropout,
                weight_init=init,
            )
            mlp = nn.FeedForward(
                s.width, s.hidden, gated=s.gated, activation=s.activation, weight_init=init
            )
            return nn.AttentionBlock(
                attention,
                mlp,
                norm=norm,
                dropout=(s.dropout, s.dropout if s.variant == "vit" else 0.0),
                drop_path=s.drop_path,
                layer_scale=s.layer_scale,
            )

        self.patches = nn.Conv2d(s.channels, s.width, s.patch, stride=s.patch, weight_init=init)
        self.class_token = param((s.width,), init)
        self.mask_token = param(s.mask_token, Constant()) if s.mask_token else None
        self.positions = param((1 + self._grid[0] * self._grid[1], s.width), init)
        self.drop = nn.Dropout(s.dropout)
        self.blocks = stacks.stack([block() for _ in range(s.depth)], repeat)
        self.norm = norm(s.width)
        self.pooler = nn.Linear(s.width, s.pooler, weight_init=init) if s.pooler else None
        features = s.width if s.variant == "vit" else 2 * s.width
        self.head = nn.Linear(features, s.classes, weight_init=init) if s.classes else None

    def __call__(self, images: ArrayLike) -> jax.Array:
        x = self.encode(images)
        if self.head is None:
            return x
        if self._settings.variant == "vit":
            return self.head(x[:, 0])
        return self.head(jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1))

    @as_layer
    def encode(self, images: ArrayLike) -> jax.Array:
        """The last hidden states, `(batch, 1 + patches, width)`."""
        if len(shape := np.shape(images)) != 4:
            raise ShapeError(f"expected images, (batch, height, width, channels); got {shape}")
        x = self.patches(images)
        places = self.positions[1:].reshape(1, *self._grid, -1)
        if x.shape[1:3] != self._grid:
            places = resize(places, x.shape[1:3], "cubic", align_corners=False)
        x = jax.lax.collapse(add_shared(x, places), 1, 3)
        first = add_shared(jnp.zeros_like(x[:, :1]), self.class_token + self.positions[0])
        x = self.drop(jnp.concatenate([first, x], 1))
        return self.norm(stacks.through(self.blocks, x))
