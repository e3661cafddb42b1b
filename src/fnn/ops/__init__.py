"""Operations on channels-last arrays. On the CPU they run on fnn's own kernels."""

from fnn.ops.convolution import conv, conv_transpose
from fnn.ops.dot_attention import attention
from fnn.ops.modes import plain
from fnn.ops.pooling import avg_pool, max_pool
from fnn.ops.rotation import RotaryScaling, rotary

__all__ = [
    "RotaryScaling",
    "attention",
    "avg_pool",
    "conv",
    "conv_transpose",
    "max_pool",
    "plain",
    "rotary",
]
