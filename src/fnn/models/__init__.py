"""Ready architectures."""

from fnn.models.lenet import LeNet

__all__ = ["LeNet"]
