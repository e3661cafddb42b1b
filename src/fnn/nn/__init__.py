"""Layers. Inputs are channels-last, and a layer computes in the float type of its input."""

from fnn.nn.activations import ELU, GELU, LeakyReLU, LogSoftmax, ReLU, Sigmoid, SiLU, Softmax, Tanh
from fnn.nn.attention import KVCache, MultiHeadAttention
from fnn.nn.augmentation import RandomCrop, RandomFlip
from fnn.nn.containers import Remat, Repeat, Sequential
from fnn.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from fnn.nn.dropout import Dropout
from fnn.nn.embedding import Embedding
from fnn.nn.linear import Linear
from fnn.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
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
from fnn.nn.recurrent import GRU, LSTM, GRUCell, LSTMCell
from fnn.nn.reshaping import Flatten, Identity
from fnn.nn.resizing import AdaptiveAvgPool, AdaptiveMaxPool, Upsample
from fnn.nn.transformer import TransformerBlock

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Identity",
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
    "RMSNorm",
    "RandomCrop",
    "RandomFlip",
    "ReLU",
    "Remat",
    "Repeat",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "TransformerBlock",
    "Upsample",
]
