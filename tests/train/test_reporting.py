import itertools
import sys

import jax
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fnn
from fnn.train.reporting import progress
from tests.support import CLASSIFICATION, blobs, stateful_net

DATA, SGD = fnn.data.Batches(blobs(48), 8), optax.sgd(0.1)


def fit(**options):
    return fnn.fit(stateful_net(), CLASSIFICATION, SGD, DATA, progress=False, **options)[1]


def test_a_log_gets_the_rate_and_the_time_left_without_the_compilation(monkeypatch, capsys):
    clock = itertools.chain([0, 29], itertools.count(39, 10))
    monkeypatch.setattr(progress, "time", type("time", (), {"monotonic": clock.__next__}))
    with progress.Progress(True, 1001) as shown:
        for done in (1, 51, 101):
            shown.show_steps(done, {"epoch": 1})
    assert capsys.readouterr().err == "51/1001  5 steps/s, 0:03:10 left  epoch 1\n"


def test_a_later_compilation_and_a_first_short_dispatch_stay_out_of_the_estimate(
    monkeypatch, capsys
):
    clock = iter([0, 1, 1.01, 31, 32, 62])
    monkeypatch.setattr(progress, "time", type("time", (), {"monotonic": clock.__next__}))
    with progress.Progress(True, 10**6) as shown:
        shown.show_steps(1, {})
        shown.show_steps(2, {})
        jax.jit(lambda x: x + 1)(0)
        shown.show_steps(3, {})
        shown.show_steps(1002, {})
        shown.show_steps(31_012, {})
    assert capsys.readouterr().err.splitlines() == [
        "3/1000000",
        "31012/1000000  1,000 steps/s, 0:16:09 left",
    ]


def test_rows_fit_80_columns_and_keep_every_metric(capsys):
    row = {"epoch": 100, "step": 123456, **{f"metric_{i}": 0.1234567 for i in range(9)}}
    with progress.Progress(True, None) as shown:
        shown.show_row(1, row)
    lines = capsys.readouterr().err.splitlines()
    assert max(map(len, lines)) <= 80
    assert "".join(lines).count("0.1235") == 9


def test_a_plot_has_a_panel_for_each_metric_with_its_values():
    history = fit(epochs=3, validation=DATA)
    figure = history.plot()
    for axes, name in zip(figure.axes, ["loss", "accuracy"], strict=True):
        assert axes.get_title() == name
        assert [[*line.get_ydata()] for line in axes.lines] == [
            history[name],
            history[f"val_{name}"],
        ]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        history.plot("los")


def test_tensorboard_reads_the_history_and_drops_what_a_restart_repeats(tmp_path):
    fit(epochs=3, seed=1, callbacks=[fnn.TensorBoard(tmp_path)])
    [first] = tmp_path.iterdir()
    first.rename(tmp_path / "events.out.tfevents.0")
    history = fit(epochs=2, callbacks=[fnn.TensorBoard(tmp_path)])
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == [6, 12]
    assert [event.value for event in events] == pytest.approx(history["loss"])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="plot extra"):
        fnn.History([{"epoch": 1, "loss": 1.0}]).plot()
