"""What `fnn train` does."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fnn.cli import backbone, objectives, process, recipes, schema, sources
from fnn.cli.actions import overview
from fnn.cli.backbone import Backbone
from fnn.cli.folder import RunFolder
from fnn.cli.preprocessing import Preprocessing, measure
from fnn.cli.schema import Config
from fnn.data.batches import Batches
from fnn.data.folders import Reader
from fnn.data.rows import fingerprint
from fnn.data.tables.examples import identifier_of
from fnn.models.hub.images import scaling_of
from fnn.parallel.placement import group_of
from fnn.store.checkpoints import Checkpoints, claim
from fnn.train.loop import fit
from fnn.train.reporting.callbacks import Callback, EarlyStopping
from fnn.train.reporting.events import TensorBoard
from fnn.train.step import compute_gradients
from fnn.train.step.state import TrainState


def train(
    config: Config,
    folder: RunFolder,
    report: Callable[[str], None],
    *,
    resume: bool,
    overwrite: bool,
) -> dict[str, float]:
    """Returns the history's row for the weights that commands will use."""
    if resume:
        config = folder.with_own_settings(config)
    process.set_arithmetic(config.train)
    placement = recipes.placement(config.parallel)
    group = group_of(placement)
    group.check_equal(config.model_dump(exclude={"data": {"path", "target_path"}}), "their configs")
    if resume:
        group.first(lambda: folder.check_resumable(config))
    elif not overwrite:
        group.first(folder.check_free)

    # All that can fail for a reason in the config comes before the folder is touched.
    settings, has_begun = config.train, resume and folder.has_begun()
    pretrained = Backbone(config.model.pretrained, False) if config.model.pretrained else None
    pretrained = folder.pretrained() if has_begun else pretrained
    source, preprocessing = _examples(
        config, pretrained, folder.preprocessing() if has_begun else None
    )
    batches = functools.partial(
        Batches, batch_size=settings.batch_size, on_device=config.data.on_device
    )
    data = batches(source.training, shuffle=settings.shuffle, seed=settings.seed)
    validation = source.validation and batches(source.validation)
    steps = min(filter(None, (settings.epochs * len(data), settings.max_steps)))
    config = _scheduled(config, steps)
    given: dict[str, Any] = {}
    if pretrained:
        loaded, given["params"], given["buffers"] = pretrained.load(config, preprocessing.outputs)
    model = backbone.held(loaded, config) if pretrained else recipes.model(config, preprocessing)
    objective = objectives.objective(config, preprocessing)
    optimizer = recipes.optimizer_of(config, model)
    key = jax.random.key(settings.seed)
    # In a list, to be handed to fit: a name here would hold its memory to the end.
    start = [TrainState.create(model, optimizer, key, placement=placement, **given)]
    callbacks: list[Callback] = [lambda run: group.first(lambda: folder.log(run.history))]
    if settings.patience:
        callbacks.append(EarlyStopping(patience=settings.patience))
    if settings.tensorboard:
        callbacks.append(TensorBoard(folder.events_folder))
    if overwrite:  # a model or objective that cannot run must not cost the old run
        compute = functools.partial(compute_gradients, model, objective)
        jax.eval_shape(compute, start[0], next(data.epoch(0)))
    if group.index == 0:
        for line in overview.before(config, source, steps):
            report(line)
        process.warn_of_missing_kernels()

    def begin() -> None:
        claim(checkpoints)
        if overwrite:
            folder.clear()
        # Resuming may yet refuse the data, so a resumed run is recorded only at its end.
        if checkpoints.latest() is None:
            if pretrained:
                pretrained.keep(folder.pretrained_folder, loaded, **given)
            folder.record(config, preprocessing)

    best = "val_loss" if settings.keep_best or settings.use_best else None
    with Checkpoints(folder.checkpoint_folder, settings.max_to_keep, keep_best=best) as checkpoints:
        group.first(begin)
        given.clear()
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
        step = folder.save(state, bool(settings.use_best))
        group.first(lambda: folder.draw(history))
    row = next((row for row in history if row["step"] == step), history[-1])
    if group.index == 0:
        for line in overview.after(config, source, preprocessing, row, history[-1]):
            report(line)
    return row


def _examples(
    config: Config, pretrained: Backbone | None, known: Preprocessing | None
) -> tuple[sources.Source, Preprocessing]:
    reader = (
        pretrained.reader() if pretrained else Reader.stretching(config.data.shape or (32, 32, 3))
    )
    source = sources.load(config, reader, known)
    if known:
        known.check_fits(source.train)
        return source, known
    given: dict[str, Any] = {}
    if source.table:
        given = {"encoder": source.table.encoder, "identifier": identifier_of(source.table)}
    elif pretrained:
        given["offset"], given["scale"] = scaling_of(pretrained.preprocessor())
    if source.validation:
        given["validation"] = fingerprint(source.validation[1])
    return source, measure(config, source.train, **given)


def _scheduled(config: Config, steps: int) -> Config:
    """By default, a schedule ends with the run's `steps`."""
    schedule = config.optimizer.schedule
    warmup = (schedule.warmup_steps or 0) if schedule else 0
    return schema.with_decay_steps(config, float(max(steps - warmup, 1)))
