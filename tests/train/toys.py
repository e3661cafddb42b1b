"""Runs whose right result can be worked out by hand."""

import numpy as np

import fnn
from fnn.init import Constant

ONES = np.ones((8, 1), "f4")


def fit(*job, **options):
    return fnn.fit(*job, **{"progress": False} | options)


def iterate(*job, **options):
    return fnn.iterate(*job, **{"progress": False} | options)


def line(weight=0.0):
    return fnn.nn.Linear(1, 1, bias=False, weight_init=Constant(weight))


def climb(model, x):
    """Under SGD, each step adds the rate times the batch's mean to the weight."""
    return {"loss": -model(x)}


def weight(state):
    return state.params["weight"].item()


def add(total, batch):
    return total + batch.sum(), {"loss": batch}


def digits(number, batch):
    """A step whose state spells out the batches that it has seen."""
    return number * 10 + batch[0], {}
