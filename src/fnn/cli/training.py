"""What `fnn train` does."""

import functools
from collections.abc import Callable

import jax

from fnn.cli import process, recipes, sources
from fnn.cli.folder import RunFolder
from fnn.cli.preprocessing import measure
from fnn.cli.schema import Config
from fnn.data.batches import Batches
from fnn.data.dataset import Dataset
from fnn.parallel.placement import group_of
from fnn.store.checkpoints import Checkpoints, claim
from fnn.train.loop import fit
from fnn.train.reporting.callbacks import Callback, EarlyStopping
from fnn.train.reporting.events import TensorBoard
from fnn.train.reporting.history import History
from fnn.train.step import compute_gradients
from fnn.train.step.state import TrainState


def train(
    config: Config,
    folder: RunFolder,
    report: Callable[[str], None],
    *,
    resume: bool,
    overwrite: bool,
) -> History:
    placement = recipes.placement(config.parallel)
    group = group_of(placement)
    group.check_equal(config.model_dump(exclude={"data": {"path", "target_path"}}), "their configs")
    if resume:
        group.first(lambda: folder.check_resumable(config))
        config = folder.with_own_retention(config)
    elif not overwrite:
        group.first(folder.check_free)

    # All that can fail for a reason in the config comes before the folder is touched.
    settings = config.train
    examples, held_out = sources.load(config.data)
    preprocessing = measure(config, examples)
    model = recipes.model(config, preprocessing)
    objective = recipes.objective(config, preprocessing)
    optimizer = recipes.optimizer(config.optimizer)
    key = jax.random.key(settings.seed)
    # In a list, to be handed to fit: a name here would hold its memory to the end.
    start = [TrainState.create(model, optimizer, key, placement=placement)]
    data = Batches(
        examples.arrays, settings.batch_size, shuffle=settings.shuffle, seed=settings.seed
    )
    validation = held_out and Batches(held_out, settings.batch_size)
    callbacks: list[Callback] = [lambda run: group.first(lambda: folder.log(run.history))]
    if settings.patience:
        callbacks.append(EarlyStopping(patience=settings.patience))
    if settings.tensorboard:
        callbacks.append(TensorBoard(folder.events_folder))
    if overwrite:  # a model or objective that cannot run must not cost the old run
        compute = functools.partial(compute_gradients, model, objective)
        jax.eval_shape(compute, start[0], next(data.epoch(0)))
    if group.index == 0:
        report(_overview(examples, len(held_out[0]) if held_out else 0))
        process.warn_of_missing_kernels()

    def begin() -> None:
        claim(checkpoints)
        if overwrite:
            folder.clear()
        # Resuming may yet refuse the data, so a resumed run is recorded only at its end.
        if checkpoints.latest() is None:
            folder.record(config, preprocessing)

    best = "val_loss" if settings.keep_best else None
    with Checkpoints(folder.checkpoint_folder, settings.max_to_keep, keep_best=best) as checkpoints:
        group.first(begin)
        state, history = fit(
            model,
            objective,
            optimizer,
            data,
            epochs=settings.epochs,
            max_steps=settings.max_steps,
            validation=validation,
            validate_every=settings.validate_every,
            state=start.pop(),
            callbacks=callbacks,
            checkpoints=checkpoints,
            checkpoint_every=settings.checkpoint_every,
            microbatches=settings.microbatches,
            placement=placement,
        )
        group.first(lambda: folder.record(config, preprocessing))
        group.first(lambda: folder.log(history, rewrite=True))
        folder.save(state)
        group.first(lambda: folder.draw(history))
    return history


def _overview(train: Dataset, held_out: int) -> str:
    task = "regression"
    if classes := train.classes:
        task = f"{len(classes)} classes ({', '.join(classes[:10])}{', ...' * (len(classes) > 10)})"
    shape = "x".join(map(str, train.inputs.shape[1:]))
    return f"{len(train.inputs):,} examples of size {shape}, and {held_out:,} held out; {task}"
