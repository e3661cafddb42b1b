"""The commands. Results go to standard output; progress and errors go to standard error."""

import functools
import importlib.util
import io
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TextIO, TypeVar

import jax
import typer

from fnn.checks.arguments import check_choice
from fnn.cli import config, process
from fnn.cli.actions import comparing, exporting, inspection, predicting, scoring, training
from fnn.cli.actions.outputs import Predictor
from fnn.cli.folder import RunFolder, to_json
from fnn.core.errors import ArgumentError, Error, import_extra
from fnn.data.tables.files import SUFFIXES
from fnn.files import local, write_text
from fnn.train.loop.failures import Interrupted
from fnn.train.reporting.history import format_row

F = TypeVar("F", bound=Callable[..., None])


def examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  fnn {command}" for command in commands)


app = typer.Typer(
    help="Train, evaluate and export neural networks.",
    epilog=examples(
        "train --data houses.csv --target price",
        "eval runs/table",
        "predict runs/table new-houses.csv",
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def command(name: str, summary: str, *shown: str) -> Callable[[F], F]:
    return app.command(name, short_help=summary, epilog=examples(*shown))


def valued(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that fnn train wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, a line for each result.")]
Averaged = Annotated[bool, typer.Option("--averaged", help="Use the weights' moving average.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint of lowest val_loss.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file.")]
Encoding = Annotated[str | None, valued("NAME", "Of a table's text, if it is not the run's.")]


def show_version(asked: bool) -> None:
    if asked:
        say(process.versions())
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=show_version, help="Print the versions, and the kernels in use."
        ),
    ] = False,
) -> None:
    pass


@command(
    "train",
    "Train a model, and write a run folder.",
    "train --data houses.csv --target price",
    "train --data photos --set model.pretrained=timm/resnet18.a1_in1k",
    "train mnist --set train.epochs=3 --out runs/short",
    "train runs/table --resume",
)
def train_command(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="CONFIG",
            help="A TOML file; table, images, mnist, housing or line; or a run to resume.",
            show_default=False,
        ),
    ] = None,
    *,
    out: Annotated[Path | None, valued("RUN", "The run folder. [default: runs/CONFIG]")] = None,
    settings: Annotated[
        list[str] | None, valued("KEY=VALUE", "Change a config key.", "--set")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run.")] = False,
    data: Annotated[Path | None, valued("PATH", "A table, or a folder of images.")] = None,
    target: Annotated[str | None, valued("COLUMN", "The table's column to predict.")] = None,
) -> None:
    """Train a model, and write a run folder.

    With --data, CONFIG is table for a file and images for a folder.
    """
    if resume and overwrite:
        raise ArgumentError("pass --resume or --overwrite, not both")
    path = _config_file(name, data, resume or out is not None)
    own_config = resume and path == RunFolder(path.parent).config_file
    folder = RunFolder(out or (path.parent if own_config else Path("runs", path.stem)))
    short = {"data.path": data, "data.target": target}.items()
    given = [f"{key}={json.dumps(str(value), ensure_ascii=False)}" for key, value in short if value]
    first_format = resume and folder.has_first_format()
    chosen = config.read(path, [*given, *(settings or ())], first_format=first_format)
    report = functools.partial(say, stream=sys.stderr)
    try:
        row = training.train(chosen, folder, report, resume=resume, overwrite=overwrite)
    except Interrupted as interrupted:
        complain("interrupted", f"{interrupted}. Run the same command with --resume to go on.")
        raise typer.Exit(128 + interrupted.signal) from None
    if jax.process_index() == 0:
        say(f"{folder.path}: {format_row(row)}")


def _config_file(name: str | None, data: Path | None, takes_run: bool) -> Path:
    if name is None:
        if data is None:
            raise ArgumentError("give a CONFIG, or --data with a table or a folder of images")
        return config.BUNDLED / ("images.toml" if local(data).is_dir() else "table.toml")
    own = RunFolder(Path(name)).config_file
    if not own.is_file() or (config.BUNDLED / f"{name}.toml").is_file():
        return config.locate(name)
    if not takes_run:
        raise ArgumentError(f"{name} is a run; pass --resume to go on, or --out to train it anew")
    return own


@command(
    "eval",
    "Score a run beside the trivial baseline.",
    "eval runs/table",
    "eval runs/table test.csv --json",
    "eval runs/images photos/test",
)
def eval_command(
    run: Run,
    data: Annotated[
        Path | None,
        typer.Argument(
            metavar="DATA",
            help="A test table or folder. [default: the held-out examples]",
            show_default=False,
        ),
    ] = None,
    *,
    json: Json = False,
    averaged: Averaged = False,
    best: Best = False,
    picture: Annotated[Path | None, valued("FILE", "[default: RUN/evaluation.png]")] = None,
    encoding: Encoding = None,
) -> None:
    """Score a trained model beside the trivial baseline, and draw a picture."""
    if picture:
        import_extra("matplotlib", "plot", "--picture")
        check_choice("the picture's ending", picture.suffix.lower(), [".png", ".svg", ".pdf"])
    folder = RunFolder(run)
    found = scoring.evaluation(
        folder, Predictor(folder, averaged=averaged, best=best), data, encoding
    )
    for line in [to_json(found.scores)] if json else scoring.report(found.scores):
        say(line)
    can_draw = importlib.util.find_spec("matplotlib") and (
        picture or os.access(folder.path, os.W_OK)
    )
    if can_draw and found.scores.keys() & {"confusion", "rmse"} and found.outputs is not None:
        from fnn.cli.actions import pictures

        pictures.draw(found, picture := picture or folder.picture_file)
        say(f"picture: {picture}", sys.stderr)


@command(
    "predict",
    "Predict from tables, images or arrays.",
    "predict runs/table new.csv --out predictions.csv --id customer",
    "predict runs/images new-photos --json",
)
def predict_command(
    run: Run,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Images, tables, arrays, or folders of them."),
    ],
    *,
    json: Json = False,
    invert: Annotated[bool, typer.Option("--invert", help="Images are dark on light.")] = False,
    averaged: Averaged = False,
    best: Best = False,
    out: Annotated[
        Path | None, valued("FILE", "Write CSV, with every class's probability.")
    ] = None,
    identifier: Annotated[
        str | None, valued("COLUMN", "The column that names each row.", "--id")
    ] = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Predict from raw input, with the run's own preprocessing."""
    if out and json:
        raise ArgumentError("--out writes CSV and --json prints JSON; pass one of them")
    if out and out.suffix.lower() in {*SUFFIXES} - {".csv", ".txt"}:
        raise ArgumentError(f"--out writes CSV, so {out} should end in .csv")
    if out:
        _check_free(out, overwrite)
    folder = RunFolder(run)
    predictor = Predictor(folder, averaged=averaged, best=best)
    column = identifier or (predictor.preprocessing.identifier if out else None)
    options = predicting.Options(
        invert, encoding or folder.config().data.encoding, column, bool(identifier)
    )
    results = predicting.results(predictor, folder, files, options)
    if out:
        write_text(out, predicting.as_csv(results, column))
    for line in [str(out)] if out else map(to_json if json else predicting.format_result, results):
        say(line)


@command("compare", "Show runs' scores beside the settings that differ.", "compare runs/*")
def compare_command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    *,
    json: Json = False,
) -> None:
    """Show the validation scores of runs beside the settings in which they differ."""
    found = comparing.comparison(runs)
    for line in map(to_json, found) if json else comparing.table(found):
        say(line)


@command(
    "export",
    "Write a run as ONNX, or as a program for JAX.",
    "export runs/table model.onnx",
    "export runs/mnist small.onnx --int8",
    "export runs/table program.safetensors",
)
def export_command(
    run: Run,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="Ending in .onnx for ONNX, and otherwise a program."),
    ],
    *,
    training: Annotated[bool, typer.Option("--training", help="A training program.")] = False,
    text: Annotated[bool, typer.Option("--text", help="Write readable StableHLO.")] = False,
    averaged: Averaged = False,
    best: Best = False,
    overwrite: Overwrite = False,
    int8: Annotated[bool, typer.Option("--int8", help="Quantize ONNX, and score it.")] = False,
) -> None:
    """Write a model that takes raw input and runs without its code."""
    _check_free(file, overwrite)
    if training and (averaged or best):
        raise ArgumentError(
            "a training program has no weights, so it takes no --averaged or --best"
        )
    is_onnx, folder = file.suffix.lower() == ".onnx", RunFolder(run)
    if is_onnx and (training or text):
        raise ArgumentError(f"--training and --text are for programs, and {file} would be ONNX")
    if int8 and not is_onnx:
        raise ArgumentError("--int8 is for ONNX; give a FILE that ends in .onnx")
    if is_onnx:
        model = exporting.onnx(folder, averaged=averaged, best=best)
        (exporting.quantized(model, folder, say) if int8 else model).save(file)
    else:
        program = exporting.program(folder, training=training, averaged=averaged, best=best)
        if text:
            write_text(file, program.text())
        else:
            program.save(file)
    say(str(file))


@command(
    "inspect", "Describe and verify a file or a run.", "inspect runs/table", "inspect model.onnx"
)
def inspect_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file or folder that fnn wrote.")],
) -> None:
    """Describe weights, a checkpoint, an export or a run, and verify the file."""
    for line in inspection.report(file):
        say(line)


def _check_free(file: Path, overwrite: bool) -> None:
    if local(file).exists() and not overwrite:
        raise ArgumentError(f"{file} exists; pass --overwrite to replace it")


def say(line: str, stream: TextIO | None = None) -> None:
    """Print a line with its control characters escaped, since it may quote a user's file."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=stream)


def complain(kind: str, message: object) -> None:
    for line in f"{kind}: {message}".split("\n"):
        say(line, sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may be beyond its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # the process is fnn's own
        process.keep_compilations()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            app(arguments, prog_name="fnn")
        except (Error, OSError) as error:
            complain("error", error)
            sys.exit(1)
