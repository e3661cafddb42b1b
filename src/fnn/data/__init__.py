"""Batches, and readers for datasets."""

from fnn.data.batches import Batches
from fnn.data.digits import fashion_mnist, mnist, mnist_sample
from fnn.data.images import read_image
from fnn.data.regression import housing, line

__all__ = ["Batches", "fashion_mnist", "housing", "line", "mnist", "mnist_sample", "read_image"]
