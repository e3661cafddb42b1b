"""A run's position, and going on from it: in the next call, or from a checkpoint."""
