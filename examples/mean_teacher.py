"""Learning digits from few labels. The teacher is a moving average of the student, which learns to
agree with it on shifted copies of unlabelled digits. `fnn.iterate` carries both.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4000)
parser.add_argument("--labels", type=int, default=200)
parser.add_argument("--agreement", type=float, default=10.0, help="0 ignores the teacher")
args = parser.parse_args()

(images, labels), test = ((x / jnp.float32(255), y) for x, y in fnn.data.mnist_sample())
known_images, known_labels = images[: args.labels], labels[: args.labels]
nn, optimizer = fnn.nn, optax.adam(2e-3)
model = nn.Sequential(
    nn.RandomCrop((28, 28), padding=2), nn.Flatten(), fnn.models.MLP([784, 256, 10], dropout=0.3)
)


class State(NamedTuple):
    student: fnn.TrainState
    teacher: fnn.Params


def step(state, unlabelled):
    guesses = jax.nn.softmax(model.apply(state.teacher, unlabelled))
    weight = args.agreement * jnp.minimum(state.student.step / 1000, 1)

    def objective(student, unlabelled):
        supervised = fnn.losses.cross_entropy(student(known_images), known_labels).mean()
        disagreement = ((jax.nn.softmax(student(unlabelled)) - guesses) ** 2).sum(-1)
        return {"loss": supervised + weight * disagreement, "disagreement": disagreement}

    student, metrics = fnn.make_step(model, objective, optimizer)(state.student, unlabelled)
    return State(student, optax.incremental_update(student.params, state.teacher, 0.02)), metrics


def validate(state):
    def accuracy(params):
        return fnn.metrics.accuracy(model.apply(params, test[0]), test[1]).mean()

    return {"student": accuracy(state.student.params), "teacher": accuracy(state.teacher)}


student = fnn.TrainState.create(model, optimizer, jax.random.key(0))
state, history = fnn.iterate(
    step,
    State(student, student.params),
    fnn.data.Batches(images, 100, shuffle=True),
    max_steps=args.steps,
    validate=validate,
    validate_every=250,
    callbacks=[fnn.EarlyStopping("val_teacher", patience=5, mode="max")],
)
last = history[-1]
print(f"test accuracy: student {last['val_student']:.3f}, teacher {last['val_teacher']:.3f}")
