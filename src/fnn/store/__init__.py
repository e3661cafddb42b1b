"""Weights and checkpoints on disk. `docs/formats.md` specifies the files."""
