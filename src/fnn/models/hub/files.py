"""The files of a checkpoint, in a folder or on the Hub."""

import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fnn.core.errors import ArgumentError, FileError, import_extra
from fnn.files import PathLike, local, replacing
from fnn.store.lazy import tensors_of

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_JSON_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Repository:
    name: PathLike
    revision: str | None

    @property
    def is_folder(self) -> bool:
        return local(self.name).is_dir() or isinstance(self.name, os.PathLike)

    def find(self, file: str) -> Path | None:
        """None if the checkpoint has no such file."""
        if self.is_folder:
            if self.revision is not None:
                raise ArgumentError(f"{self.name} is a folder, and revision= is for the Hub")
            return path if (path := local(self.name) / file).is_file() else None
        hub = import_extra(
            "huggingface_hub", "pretrained", f"{self.name} is no folder, and fetching it"
        )
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # its errors share no base class
            if isinstance(error, hub.errors.EntryNotFoundError) and file != "config.json":
                response = getattr(error, "response", getattr(error.__cause__, "response", None))
                answered = response is not None and response.status_code < 429
                known = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
                if not answered and known is None:
                    warnings.warn(
                        f"the Hub cannot be reached, so {self.name} is taken to have no {file}",
                        stacklevel=1,
                    )
                return None
            raise FileError(
                f"{self.name} is no folder, and its {file} could not be fetched: {error}"
            ) from error

    def file(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            kind = "folder" if self.is_folder else "checkpoint"
            raise FileError(f"{self.name} is not a {kind} that holds {file}")
        return path

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if (path := self.find(file) if optional else self.file(file)) is None:
            return {}
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise FileError(f"{path} is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB")
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is not a JSON object: {error}") from None
        if not isinstance(value, dict):
            raise FileError(f"{path} is not a JSON object")
        return value

    def copy(self, files: Iterable[str], folder: PathLike) -> None:
        """Those of `files` that there are."""
        for path in filter(None, map(self.find, files)):
            with replacing(local(folder) / path.name) as written:
                shutil.copyfile(path, written)

    def tensors(self) -> dict[str, Any]:
        """They are read only when they are used."""
        if path := self.find(WEIGHTS):
            return tensors_of(path)
        if not self.find(INDEX):
            raise FileError(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}. fnn reads no pickle, such as "
                "pytorch_model.bin, since that can run code."
            )
        places = self.json(INDEX).get("weight_map")
        if not (isinstance(places, dict) and all(map(_is_plain_name, places.values()))):
            raise FileError(f"the weight_map of {INDEX} must name a file beside it for each tensor")
        shards = {file: tensors_of(self.file(file)) for file in sorted({*places.values()})}
        for name, file in places.items():
            if name not in shards[file]:
                raise FileError(f"{INDEX} says that {name} is in {file}, and it is not")
        return {name: shards[file][name] for name, file in places.items()}


def _is_plain_name(file: object) -> bool:
    return isinstance(file, str) and Path(file).name == file
