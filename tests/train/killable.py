"""Trains with dropout and BatchNorm, resuming from the folder it is given, until it is done."""

import os
import signal
import sys
import threading
import warnings

import optax

import fnn
from fnn import files
from tests.support import CLASSIFICATION, blobs, stateful_net


def main(folder, epochs, delay, syncs):
    """Die `delay` seconds into training, or inside a save, just before sync number `syncs`."""

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def sync_or_die(*arguments, sync=files.sync, left=iter(range(syncs - 1))):  # noqa: B008
        sync(*arguments) if next(left, None) is not None else die()

    if syncs:
        files.sync = sync_or_die
    timer = threading.Timer(delay, die)
    timer.daemon = True
    warnings.filterwarnings("ignore", "the checkpoint at step")
    state, history = fnn.fit(
        stateful_net(),
        CLASSIFICATION,
        fnn.optim.ema(optax.adam(optax.cosine_decay_schedule(0.01, 10_000)), 0.9),
        fnn.data.Batches(blobs(403), 8, shuffle=True),
        epochs=epochs,
        validation=fnn.data.Batches(blobs(16), 8),
        # The clock starts once all is compiled, so that it runs out during steps and saves.
        callbacks=[lambda run: delay and not timer.ident and timer.start()],
        checkpoints=fnn.Checkpoints(f"{folder}/checkpoints", max_to_keep=2),
        checkpoint_every=20,
        progress=False,
    )
    timer.cancel()
    fnn.save(f"{folder}/result.safetensors", {"state": state, "history": list(history)})


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
