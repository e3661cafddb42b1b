"""Ready architectures, and checkpoints from the Hugging Face Hub."""

from fnn.models.generation import generate
from fnn.models.gpt2 import GPT2
from fnn.models.hub.inputs import preprocessor
from fnn.models.hub.loading import pretrained
from fnn.models.hub.saving import save_pretrained
from fnn.models.lenet import LeNet
from fnn.models.mlp import MLP
from fnn.models.resnet import ResNet

__all__ = [
    "GPT2",
    "MLP",
    "LeNet",
    "ResNet",
    "generate",
    "preprocessor",
    "pretrained",
    "save_pretrained",
]
