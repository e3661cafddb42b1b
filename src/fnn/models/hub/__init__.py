"""Checkpoints in the form of the Hugging Face Hub: reading, writing, and their inputs."""
