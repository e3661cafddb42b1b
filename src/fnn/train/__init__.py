"""Training, in four parts: the pure `step`, `feeding` it, `reporting` on it, and the `loop`."""
