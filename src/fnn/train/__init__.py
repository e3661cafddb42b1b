"""The training state, the pure step, and the loops built on it."""
