"""The commands. Results go to standard output; progress and errors go to standard error."""

import functools
import io
import sys
import warnings
from pathlib import Path
from typing import Annotated, TextIO

import jax
import typer

from fnn.cli import config, exporting, inspection, predicting, process, recipes, training
from fnn.cli.folder import RunFolder, to_json
from fnn.core.errors import ArgumentError, Error
from fnn.core.module import predict
from fnn.data.batches import Batches
from fnn.files import write_text
from fnn.train.loop import evaluate
from fnn.train.loop.failures import Interrupted
from fnn.train.reporting.history import format_row

app = typer.Typer(
    help="Train, evaluate and export neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that fnn train wrote.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, a line for each result.")]
Averaged = Annotated[bool, typer.Option("--averaged", help="Use the weights' moving average.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint of lowest val_loss.")]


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


@app.command("train")
def train_command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A TOML file, or table, images, mnist, housing or line."
        ),
    ],
    *,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder. [default: runs/CONFIG]")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a config key.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run.")] = False,
) -> None:
    """Train a model, and write a run folder."""
    if resume and overwrite:
        raise ArgumentError("pass --resume or --overwrite, not both")
    path = config.locate(name)
    own_config = resume and path == RunFolder(path.parent).config_file
    folder = RunFolder(out or (path.parent if own_config else Path("runs", path.stem)))
    chosen = config.read(path, settings or ())
    try:
        history = training.train(
            chosen,
            folder,
            functools.partial(say, stream=sys.stderr),
            resume=resume,
            overwrite=overwrite,
        )
    except Interrupted as interrupted:
        complain("interrupted", f"{interrupted}. Run the same command with --resume to go on.")
        raise typer.Exit(128 + interrupted.signal) from None
    if jax.process_index() == 0:
        say(f"{folder.path}: {format_row(history[-1])}")


@app.command("eval")
def eval_command(
    run: Run, *, json: Json = False, averaged: Averaged = False, best: Best = False
) -> None:
    """Measure a trained model on its held-out data."""
    folder = RunFolder(run)
    model, params, buffers = folder.trained(averaged=averaged, best=best)
    settings, preprocessing, (_, held_out) = folder.config(), folder.preprocessing(), folder.data()
    if held_out is None:
        raise ArgumentError(f"{run} has no held-out data, since data.validation is 0")
    data = Batches(held_out, settings.train.batch_size)
    metrics = evaluate(model, recipes.objective(settings, preprocessing), (params, buffers), data)
    say(to_json(metrics) if json else format_row(metrics))


@app.command("predict")
def predict_command(
    run: Run,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Images, tables with a header, or arrays."),
    ],
    *,
    json: Json = False,
    invert: Annotated[bool, typer.Option("--invert", help="Images are dark on light.")] = False,
    averaged: Averaged = False,
    best: Best = False,
) -> None:
    """Predict from raw input, with the run's own preprocessing."""
    folder = RunFolder(run)
    model, params, buffers = folder.trained(averaged=averaged, best=best)
    preprocessing = folder.preprocessing()
    forward = jax.jit(lambda p, b, x: preprocessing.restore(predict(model, p, b, preprocessing(x))))
    trained = functools.partial(forward, params, buffers)
    for result in predicting.results(trained, preprocessing, files, invert):
        say(to_json(result) if json else predicting.format_result(result))


@app.command("export")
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
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Quantize ONNX, and score it.")] = False,
) -> None:
    """Write a model that takes raw input and runs without its code."""
    if file.exists() and not overwrite:
        raise ArgumentError(f"{file} exists; pass --overwrite to replace it")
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


@app.command("inspect")
def inspect_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file or folder that fnn wrote.")],
) -> None:
    """Describe weights, a checkpoint, an export or a run, and verify the file."""
    for line in inspection.report(file):
        say(line)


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
