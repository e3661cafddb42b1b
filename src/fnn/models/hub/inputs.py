"""Choosing a checkpoint's preprocessor."""

from typing import Any

from fnn.files import PathLike
from fnn.models.hub.files import Repository
from fnn.models.hub.images import ImagePreprocessor, is_for_images
from fnn.models.hub.texts import TextPreprocessor


def preprocessor(name: PathLike, *, revision: str | None = None) -> Any:
    """Load a checkpoint's tokenizer or image preprocessing, to make the inputs of its model.

    For a text model, the result, here called `prepare`, offers these:

    - `prepare(texts, pairs=None, *, length=None)` returns a dict of `tokens` and `mask`, each
      `(batch, length)`, for `model.apply(params, **prepare(texts))`. `pairs` has a second text for
      each text, and for BERT it adds `segments`. Texts are padded to the longest, or are padded and
      cut to `length`. The padding is on the left for a decoder that generates text. Without
      `length`, a text that is too long for the model is cut, with a warning.
    - `prepare.encode(texts, *, length=None)` returns a list of ids for each text, without padding,
      as `generate` and `fnn.data.RaggedBatches` take them.
    - `prepare.decode(ids)` returns the text of one row of ids, or a list of texts for several rows.
      Special tokens are left out.
    - `prepare.stop` lists the ids that end a text, for `generate`.
    - `prepare.limit` is the most tokens that the model takes, or None.

    For an image model, `prepare(images)` takes one image or a list of them, as paths, Pillow images
    or uint8 arrays. It returns float32 `(batch, height, width, channels)`, resized and normalized
    as the checkpoint says.

    Both kinds have `prepare.save(folder)`, which copies the preprocessor's files into a folder.

    Args:
        name: A local folder, or a name on the Hugging Face Hub.
        revision: A branch, tag or commit on the Hub.

    Returns:
        The callable that is described above. Its arrays are NumPy's.

    Raises:
        FileError: The checkpoint, or its tokenizer's or preprocessor's file, cannot be found,
            downloaded or read.
        ArgumentError: Those files have a setting that fnn lacks, or `revision` comes with a folder.
        MissingExtraError: fnn's `pretrained` extra, which downloads and tokenizes, is not
            installed.

    >>> prepare = fnn.models.preprocessor("distilbert/distilgpt2")  # doctest: +SKIP
    >>> prepare.encode(["The dog", "Hello"])  # doctest: +SKIP
    [[464, 3290], [15496]]
    >>> prepare(["The dog", "Hello"])["mask"].tolist()  # doctest: +SKIP
    [[True, True], [False, True]]
    """
    repository = Repository(name, revision)
    config = repository.json("config.json")
    if is_for_images(config):
        return ImagePreprocessor(repository, config)
    return TextPreprocessor(repository, config)
