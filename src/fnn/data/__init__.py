"""Batches, and readers for your own files and for a few datasets."""

from fnn.data.arrays import read_array
from fnn.data.batches import Batches
from fnn.data.dataset import Dataset
from fnn.data.digits import fashion_mnist, mnist, mnist_sample
from fnn.data.folders import read_image_folder
from fnn.data.images import read_image
from fnn.data.mixing import cutmix, mixup
from fnn.data.ragged import Padded, RaggedBatches
from fnn.data.regression import housing, line
from fnn.data.splitting import split
from fnn.data.tables import read_table
from fnn.data.tables.encoder import TableEncoder

__all__ = [
    "Batches",
    "Dataset",
    "Padded",
    "RaggedBatches",
    "TableEncoder",
    "cutmix",
    "fashion_mnist",
    "housing",
    "line",
    "mixup",
    "mnist",
    "mnist_sample",
    "read_array",
    "read_image",
    "read_image_folder",
    "read_table",
    "split",
]
