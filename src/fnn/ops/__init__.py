"""Operations on channels-last arrays, each with lowerings tuned for the CPU."""

from fnn.ops.convolution import conv
from fnn.ops.pooling import avg_pool, max_pool

__all__ = ["avg_pool", "conv", "max_pool"]
