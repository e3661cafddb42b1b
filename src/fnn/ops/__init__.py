"""Operations on channels-last arrays, each with lowerings tuned for the CPU."""

from fnn.ops.attending import attention, rotary
from fnn.ops.convolution import conv
from fnn.ops.pooling import avg_pool, max_pool
from fnn.ops.transposed import conv_transpose

__all__ = ["attention", "avg_pool", "conv", "conv_transpose", "max_pool", "rotary"]
