"""A run folder: the resolved config, the preprocessing, metrics, weights and checkpoints."""

import functools
import importlib.util
import json
import shlex
import warnings
from pathlib import Path
from typing import Any

import pydantic
import tomli_w

from fnn.cli import backbone, recipes, schema, sources
from fnn.cli import config as configs
from fnn.cli.preprocessing import Preprocessing
from fnn.core.context import Buffers, Params
from fnn.core.errors import ArgumentError, FileError
from fnn.core.module import Module
from fnn.core.paths import Tree
from fnn.data.folders import Reader
from fnn.data.images import read_image
from fnn.data.rows import fingerprint
from fnn.files import local, replacing, sweep, write_text
from fnn.optim import averaging
from fnn.optim.search import find
from fnn.store import container
from fnn.store.checkpoints import Checkpoints, sweep_parts
from fnn.train.reporting.history import History
from fnn.train.step.state import TrainState

# The keys that may change when a run resumes, since they alter no step that it has taken.
_FREE_KEYS = {
    *("data.path", "data.target_path", "data.stream", "data.on_device"),
    *("train.tensorboard", "train.deterministic", "train.tf32"),
    *("train.epochs", "train.max_steps", "train.validate_every", "train.patience"),
    *("train.checkpoint_every", "train.max_to_keep", "train.keep_best", "train.use_best"),
    *("parallel.placement", "parallel.devices", "parallel.scheduler"),
}
# Those of them that keep the run's value unless they are given.
_LASTING_KEYS = {
    "train": {"max_to_keep", "keep_best", "deterministic", "tf32"},
    "data": {"on_device"},
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = local(path)
        self.config_file = path / "config.toml"
        self.preprocessing_file = path / "preprocessing.json"
        self.metrics_file = path / "metrics.jsonl"
        self.weights_file = path / "weights.safetensors"
        self.checkpoint_folder = path / "checkpoints"
        self.curves_file = path / "curves.png"
        self.picture_file = path / "evaluation.png"
        self.pretrained_folder = path / "pretrained"
        self.events_folder = path / "tensorboard"
        self._finish = f"finish it with: fnn train {shlex.quote(str(path))} --resume"
        self._logged: int | None = None

    def check_free(self) -> None:
        files = (self.config_file, self.preprocessing_file, self.metrics_file, self.weights_file)
        if any(file.exists() for file in files) or Checkpoints(self.checkpoint_folder).steps():
            raise FileError(
                f"{self.path} already holds a run. Pass --resume to go on with it, --overwrite to "
                "replace it, or another --out."
            )

    def check_resumable(self, config: schema.Config) -> None:
        if not self.config_file.exists():
            self.check_free()
            return
        if self.weights_file.exists() and not Checkpoints(self.checkpoint_folder).steps():
            raise FileError(
                f"cannot resume {self.path}: it has weights but no checkpoint. Pass --overwrite to "
                "train anew, or another --out."
            )
        then, now = (configs.flat(c.model_dump(exclude_none=True)) for c in (self.config(), config))
        for key in sorted({*then, *now} - _FREE_KEYS):
            if then.get(key) != now.get(key):
                raise ArgumentError(
                    f"cannot resume {self.path}: {key} was {then.get(key)!r}, and now is "
                    f"{now.get(key)!r}. To use the run's own config, {self._finish}"
                )

    def with_own_settings(self, config: schema.Config) -> schema.Config:
        """The run's own retention, arithmetic and schedule hold where `config` does not say."""
        if not self.config_file.exists():
            return config
        own, sections = self.config(), {}
        for name, keys in _LASTING_KEYS.items():
            given = getattr(config, name)
            unsaid = getattr(own, name).model_dump(include=keys - given.model_fields_set)
            sections[name] = given.model_copy(update=unsaid)
        steps = own.optimizer.schedule.decay_steps if own.optimizer.schedule else None
        return schema.with_decay_steps(config, steps).model_copy(update=sections)

    def has_begun(self) -> bool:
        return self.config_file.exists() and bool(Checkpoints(self.checkpoint_folder).steps())

    def has_first_format(self) -> bool:
        return self.preprocessing_file.exists() and self.preprocessing().version == 1

    def clear(self) -> None:
        """Delete the results that fnn wrote here, and nothing else."""
        for path in (c.path for c in Checkpoints(self.checkpoint_folder).listing()):
            path.unlink()
        sweep_parts(self.checkpoint_folder)
        events = self.events_folder.glob("events.out.tfevents.*.fnn")
        for path in (
            self.metrics_file,
            self.weights_file,
            self.curves_file,
            self.picture_file,
            *events,
        ):
            path.unlink(missing_ok=True)

    def record(self, config: schema.Config, preprocessing: Preprocessing) -> None:
        sweep(self.path)
        write_text(self.config_file, tomli_w.dumps(config.model_dump(exclude_none=True)))
        write_text(
            self.preprocessing_file,
            preprocessing.model_dump_json(indent=2, exclude_none=True) + "\n",
        )

    def log(self, history: History, *, rewrite: bool = False) -> None:
        """Bring `metrics.jsonl` up to date. A killed run's file may be ahead, so start it anew."""
        rows = history[0 if rewrite else self._logged :]
        text = "".join(to_json(row) + "\n" for row in rows)
        if rewrite or self._logged is None:
            write_text(self.metrics_file, text)
        else:
            with self.metrics_file.open("a", encoding="utf-8") as file:
                file.write(text)
        self._logged = len(history)

    def draw(self, history: History) -> None:
        """Write the learning curves, if the `plot` extra is installed."""
        if history and importlib.util.find_spec("matplotlib"):
            with replacing(self.curves_file) as written:
                history.plot().savefig(written)

    def config(self) -> schema.Config:
        if not self.config_file.is_file():
            raise FileError(f"{self.path} is not a run folder: it has no config.toml")
        return configs.read(self.config_file)

    def preprocessing(self) -> Preprocessing:
        try:
            return Preprocessing.model_validate_json(self.preprocessing_file.read_bytes())
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise FileError(f"{self.preprocessing_file} is damaged: {problem}") from None

    def pretrained(self) -> backbone.Backbone | None:
        return (
            backbone.Backbone(self.pretrained_folder, True)
            if self.config().model.pretrained
            else None
        )

    def reader(self, invert: bool = False) -> Reader:
        """How the run reads an image file."""
        if not (pretrained := self.pretrained()):
            shape: Any = self.preprocessing().shape  # checked only if an image is read
            return Reader(functools.partial(read_image, shape=shape, invert=invert), shape)
        if invert:
            raise ArgumentError("--invert is for ink on paper, and not for a pretrained model")
        return pretrained.reader()

    def data(self) -> sources.Source:
        """The run's examples, read anew."""
        config, preprocessing = self.config(), self.preprocessing()
        source = sources.load(config, self.reader(), preprocessing)
        preprocessing.check_fits(source.train)
        if source.validation and preprocessing.fingerprint not in (
            None,
            fingerprint(source.train.arrays),
        ):
            message = "the data has changed, so the examples now held out may have been trained on"
            warnings.warn(message, stacklevel=1)
        return source

    def history(self) -> list[dict[str, Any]]:
        try:
            return [*map(json.loads, self.metrics_file.read_bytes().splitlines())]
        except ValueError:
            raise FileError(f"{self.metrics_file} is damaged; {self._finish}") from None

    def best_step(self) -> int | None:
        """That of the weights that commands use, if those are not the last."""
        step: int | None = container.read_header(self.weights_file).info.get("best_step")
        return step

    def save(self, state: TrainState, use_best: bool) -> int:
        """Write the weights that commands use, and return their step."""
        info = {"step": int(state.step)}
        if use_best and (best := self._ranked().best()) is not None:
            state, info["best_step"] = self._ranked().restore(state, step=best), best
        weights = _weights(state.params, state.buffers, state.opt_state)
        container.write(self.weights_file, container.Contents("weights", info, weights))
        return int(state.step)

    def model(self) -> Module:
        config, preprocessing = self.config(), self.preprocessing()
        if pretrained := self.pretrained():
            return backbone.held(pretrained.load(config, preprocessing.outputs)[0], config)
        return recipes.model(config, preprocessing)

    def trained(self, *, averaged: bool, best: bool) -> tuple[Module, Params, Buffers]:
        model, weights = self.model(), self._best() if best else self._last()
        if averaged and "averaged" not in weights:
            raise ArgumentError("--averaged needs a run that was trained with optimizer.ema_decay")
        if "params" not in weights:
            raise FileError(f"{self.weights_file} has no 'params'; fnn train did not write it")
        return model, weights["averaged" if averaged else "params"], weights.get("buffers", {})

    def _last(self) -> Tree:
        if not self.weights_file.exists():
            raise FileError(f"{self.path} has no weights yet; {self._finish}")
        contents, latest = container.read(self.weights_file), self._ranked().latest()
        if latest not in (None, step := contents.info.get("step", latest)):
            warnings.warn(
                f"these weights are of step {step}, and the run has since gone on to step "
                f"{latest}; {self._finish}",
                stacklevel=1,
            )
        return contents.tree

    def _best(self) -> Tree:
        settings = self.config().train
        if not (settings.keep_best or settings.use_best) or (step := self._ranked().best()) is None:
            raise ArgumentError("--best needs a run that was validated with train.keep_best")
        state = self._ranked().restore(step=step)
        return _weights(state["params"], state["buffers"], state["opt_state"])

    def _ranked(self) -> Checkpoints:
        return Checkpoints(self.checkpoint_folder, keep_best="val_loss")


def _weights(params: Params, buffers: Buffers, opt_state: Tree) -> Tree:
    averaged = (
        {"averaged": averaging.averaged(opt_state)} if find(opt_state, averaging.is_ema) else {}
    )
    return {"params": params, "buffers": buffers, **averaged}


def to_json(row: dict[str, Any]) -> str:
    """One line of standard JSON, which has no NaN or infinity: those become null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))
