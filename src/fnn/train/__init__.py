"""Training, in four parts: the pure `step`, `feeding` it, `reporting` on it, and the `loop`."""

from fnn.train import moved

moved.install()
