"""The commands. Results go to standard output; progress and errors go to standard error."""

import functools
import io
import sys
import warnings
from pathlib import Path
from typing import Annotated, TextIO

import jax
import typer

from fnn import export, nn
from fnn.cli import config, inspection, predicting, process, recipes, sources, training
from fnn.cli.folder import RunFolder, to_json
from fnn.core.errors import ArgumentError, Error
from fnn.core.module import predict
from fnn.data.batches import Batches
from fnn.data.rows import fingerprint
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
    settings = folder.config()
    preprocessing, (examples, held_out) = folder.preprocessing(), sources.load(settings.data)
    if held_out is None:
        raise ArgumentError(f"{run} has no held-out data, since data.validation is 0")
    if (examples.columns, examples.classes) != (preprocessing.columns, preprocessing.classes):
        raise ArgumentError(f"{settings.data.path} has other columns or classes than it had")
    if preprocessing.fingerprint not in (None, fingerprint(examples.arrays)):
        message = "the data has changed, so the examples now held out may have been trained on"
        warnings.warn(message, stacklevel=1)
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
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write the program.")],
    *,
    training: Annotated[bool, typer.Option("--training", help="A training program.")] = False,
    text: Annotated[bool, typer.Option("--text", help="Write readable StableHLO.")] = False,
    averaged: Averaged = False,
    best: Best = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write a program that takes raw input and runs without the model's code."""
    if file.exists() and not overwrite:
        raise ArgumentError(f"{file} exists; pass --overwrite to replace it")
    if training and (averaged or best):
        raise ArgumentError(
            "a training program has no weights, so it takes no --averaged or --best"
        )
    folder = RunFolder(run)
    settings, preprocessing = folder.config(), folder.preprocessing()
    x, y = preprocessing.example()
    program: export.FrozenProgram | export.TrainingProgram
    if training:
        model = recipes.model(settings, preprocessing)
        objective = recipes.objective(settings, preprocessing)
        optimizer = recipes.optimizer(settings.optimizer)
        program = export.training(model, objective, optimizer, (x, y))
    else:
        model, params, buffers = folder.trained(averaged=averaged, best=best)
        whole = nn.Sequential(preprocess=preprocessing, model=model, restore=preprocessing.restore)
        program = export.inference(whole, {"model": params}, x, buffers={"model": buffers})
    names = {"columns", "classes"}
    program.metadata = preprocessing.model_dump(mode="json", include=names, exclude_none=True)
    if text:
        write_text(file, program.text())
    else:
        program.save(file)
    say(str(file))


@app.command("inspect")
def inspect_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file or folder that fnn wrote.")],
) -> None:
    """Describe weights, a checkpoint, a program or a run, and verify a file's checksum."""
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
