"""Ready architectures."""

from fnn.models.gpt2 import GPT2, generate
from fnn.models.hub import pretrained
from fnn.models.lenet import LeNet
from fnn.models.mlp import MLP
from fnn.models.resnet import ResNet

__all__ = ["GPT2", "MLP", "LeNet", "ResNet", "generate", "pretrained"]
