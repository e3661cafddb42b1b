"""Choosing a checkpoint's preprocessor."""

from typing import Any

from fnn.files import PathLike
from fnn.models.hub.files import Repository
from fnn.models.hub.images import ImagePreprocessor, is_for_images
from fnn.models.hub.texts import TextPreprocessor


def preprocessor(name: PathLike, *, revision: str | None = None) -> Any:
    """A function from a checkpoint's raw inputs to its model's arrays. See `pretrained` for `name`.

    For a text model, `prepare(texts, pairs=None, length=None)` gives a dict of `tokens`, `mask` and
    for pairs `segments`, so that the call is `model.apply(params, **prepare(texts))`. Texts are
    padded to the longest, on the left for a decoder, or padded and cut to `length`. It also has
    `encode(texts)` for lists without padding, `decode(ids)`, and the `stop` tokens for `generate`.

    For an image model, `prepare(images)` takes paths, Pillow images or arrays of bytes, and gives
    `(batch, height, width, channels)`, resized and normalized as the checkpoint says.

    Either has `save(folder)`, which copies its files there.
    """
    repository = Repository(name, revision)
    config = repository.json("config.json")
    if is_for_images(config):
        return ImagePreprocessor(repository, config)
    return TextPreprocessor(repository, config)
