"""Bringing batches to a compiled step, many to a dispatch."""
