"""Layers. Inputs are channels-last, and a layer computes in the float type of its input."""

from fnn.nn.activations import ELU, GELU, LeakyReLU, LogSoftmax, ReLU, Sigmoid, SiLU, Softmax, Tanh
from fnn.nn.containers import Sequential
from fnn.nn.convolution import Conv2d
from fnn.nn.dropout import Dropout
from fnn.nn.linear import Linear
from fnn.nn.normalization import BatchNorm
from fnn.nn.pooling import AvgPool2d, GlobalAvgPool, GlobalMaxPool, MaxPool2d
from fnn.nn.reshaping import Flatten

__all__ = [
    "ELU",
    "GELU",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]
