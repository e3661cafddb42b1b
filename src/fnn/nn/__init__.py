"""Layers.

Inputs have their channels last, so a batch of images is `(batch, height, width, channels)`. A layer
computes in the float type of its input.

A layer holds no arrays. `layer.init(key)` makes its parameters, as a nested dict, and
`layer.apply(params, x)` calls it with them. A layer without parameters takes `{}`. A path such as
`input/weight` stands for `params["input"]["weight"]`.
"""

from fnn.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from fnn.nn.attention import KVCache, MultiHeadAttention
from fnn.nn.augmentation import RandomCrop, RandomFlip, RandomResizedCrop
from fnn.nn.blocks import AttentionBlock, FeedForward
from fnn.nn.containers import Remat, Repeat, Sequential
from fnn.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from fnn.nn.dropout import ChannelDropout, Dropout, DropPath
from fnn.nn.embedding import Embedding
from fnn.nn.linear import Linear
from fnn.nn.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from fnn.nn.pooling import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from fnn.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, StackedRNN
from fnn.nn.reshaping import Flatten, Identity
from fnn.nn.resizing import AdaptiveAvgPool, AdaptiveMaxPool, Pad, Resize, Upsample
from fnn.nn.transformer import TransformerBlock
from fnn.nn.weight_norms import SpectralNorm, WeightNorm

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AttentionBlock",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "ChannelDropout",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DropPath",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Identity",
    "InstanceNorm",
    "KVCache",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MultiHeadAttention",
    "PReLU",
    "Pad",
    "RMSNorm",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "ReLU",
    "Remat",
    "Repeat",
    "Resize",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SpectralNorm",
    "StackedRNN",
    "Tanh",
    "TransformerBlock",
    "Upsample",
    "WeightNorm",
]
