"""What `fnn train` does."""

from typing import Any

import jax

from fnn import optim
from fnn.cli import inputs, recipes
from fnn.cli.config import Config
from fnn.cli.folder import RunFolder
from fnn.data.batches import Batches
from fnn.parallel.placement import group_of
from fnn.store.checkpoints import Checkpoints, claim
from fnn.store.weights import save
from fnn.train.callbacks import Callback, EarlyStopping
from fnn.train.history import History
from fnn.train.loop import fit
from fnn.train.state import TrainState


def train(config: Config, folder: RunFolder, *, resume: bool, overwrite: bool) -> History:
    placement = recipes.placement(config.parallel)
    group = group_of(placement)
    group.check_equal(config.model_dump(exclude={"data": {"path"}}), "their configs")
    if resume:
        group.first(lambda: folder.check_resumable(config))
    elif not overwrite:
        group.first(folder.check_free)

    # All that can fail for a reason in the config comes before the folder is touched.
    settings = config.train
    examples, held_out = inputs.load(config.data)
    preprocessing = inputs.fit_preprocessing(config.data, examples)
    model, optimizer = (
        recipes.model(config.model, preprocessing),
        recipes.optimizer(config.optimizer),
    )
    state = TrainState.create(model, optimizer, jax.random.key(settings.seed), placement=placement)
    data = Batches(examples, settings.batch_size, shuffle=settings.shuffle, seed=settings.seed)
    validation = Batches(held_out, settings.batch_size)
    callbacks: list[Callback] = [lambda run: group.first(lambda: folder.log(run.history))]
    if settings.patience:
        callbacks.append(EarlyStopping(patience=settings.patience))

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
            recipes.objective(preprocessing),
            optimizer,
            data,
            epochs=settings.epochs,
            max_steps=settings.max_steps,
            validation=validation,
            state=state,
            callbacks=callbacks,
            checkpoints=checkpoints,
            checkpoint_every=settings.checkpoint_every,
            microbatches=settings.microbatches,
            placement=placement,
        )
        weights: dict[str, Any] = {"params": state.params, "buffers": state.buffers}
        if config.optimizer.ema_decay is not None:
            weights["averaged"] = optim.averaged(state.opt_state)
        group.first(lambda: folder.record(config, preprocessing))
        group.first(lambda: folder.log(history, rewrite=True))
        save(folder.weights_file, weights)
    return history
