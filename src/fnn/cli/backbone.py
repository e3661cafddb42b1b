"""An image model from the Hub, to be fine-tuned."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnn import models
from fnn.cli.schema import Config
from fnn.core.context import Buffers, Params
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.data.folders import Reader
from fnn.files import PathLike
from fnn.models.hub.files import Repository
from fnn.models.hub.images import ImagePreprocessor, is_for_images, pixels_of
from fnn.nn.surgery import evaluating


@dataclasses.dataclass(frozen=True)
class Backbone:
    """`source` is a name on the Hub, or the copy that a run folder keeps."""

    source: PathLike
    is_copy: bool

    def preprocessor(self) -> ImagePreprocessor:
        repository = Repository(self.source, None)
        if not is_for_images(config := repository.json("config.json")):
            raise ArgumentError(
                f"model.pretrained takes a ResNet or a ViT; {self.source} is neither"
            )
        return ImagePreprocessor(repository, config)

    def reader(self) -> Reader:
        read = functools.partial(pixels_of, self.preprocessor())
        wide, tall = (read(np.zeros(sides, np.uint8)).shape for sides in ((2, 3), (3, 2)))
        if wide != tall:
            raise ArgumentError(f"{self.source} does not bring images to one size")
        return Reader(read, wide)

    def load(self, config: Config, classes: int) -> tuple[Module, Params, Buffers]:
        """With a fresh head, unless this is the copy, which has that head already."""
        head: dict[str, Any] = {"classes": classes, "key": jax.random.key(config.train.seed)}
        return models.pretrained(self.source, **({} if self.is_copy else head))

    def keep(self, folder: Path, model: Module, params: Params, buffers: Buffers) -> None:
        """So the run needs the Hub no more, and a new revision there does not change it."""
        self.preprocessor().save(folder)
        models.save_pretrained(folder, model, params, buffers)


def body_of(model: Module) -> str:
    """The selector of all but the head."""
    return "!fc" if isinstance(model, models.ResNet) else "!head"


def held(model: Module, config: Config) -> Module:
    """A frozen backbone keeps its statistics too."""
    return evaluating(model, body_of(model)) if config.model.freeze_backbone else model
