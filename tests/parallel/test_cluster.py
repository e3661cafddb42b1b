"""Real processes on the loopback interface."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import fnn
from fnn.parallel.group import reporting_losses
from tests.support import ROOT, assert_close, assert_identical, python

TRAIN = "-m", "fnn", "train", "mnist", "--set", "train.epochs=1"
# Rounding noise grows under Adam and max pooling, so runs are compared after some plain steps.
SHORT = *TRAIN, "--set", "train.max_steps=10", "--set", "optimizer.name=sgd"
SHARDED = "--set", "parallel.placement=fully_sharded"
OFTEN = "--set", "train.checkpoint_every=10"
ON_CPU = {"JAX_PLATFORMS": "cpu"}


@contextlib.contextmanager
def cluster(*arguments, cwd):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"FNN_COORDINATOR": address, "FNN_PROCESSES": "2", "FNN_TIMEOUT": "30", **ON_CPU}
    with contextlib.ExitStack() as stack:
        members = []
        for index in range(2):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=cwd,
                env=os.environ | shared | {"FNN_PROCESS_INDEX": str(index)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            members.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield members


def finish(members, code=0):
    outputs = [process.communicate(timeout=180) for process in members]
    assert [process.returncode for process in members] == [code] * len(members), outputs
    return outputs


def together(*arguments, cwd):
    with cluster(*arguments, cwd=cwd) as members:
        return finish(members)


def await_checkpoint(run, members, after=0):
    while (fnn.Checkpoints(run / "checkpoints").latest() or 0) <= after:
        assert all(process.poll() is None for process in members), finish(members)
        time.sleep(0.01)


def weights(run):
    return fnn.load(run / "weights.safetensors")


@pytest.mark.slow
def test_two_processes_match_one_and_only_the_first_reports(tmp_path):
    # Sharded steps run XLA's forms, and another form's rounding can tip a maximum.
    python(*SHORT, "--out", "one", cwd=tmp_path, env=ON_CPU | {"FNN_KERNELS": "off"})
    first, second = together(*SHORT, "--out", "two", cwd=tmp_path)
    assert "step 10" in first[0]
    assert "step" not in "".join(second)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-4)
    rows = [json.loads((tmp_path / run / "metrics.jsonl").read_text()) for run in ("one", "two")]
    assert rows[1] == pytest.approx(rows[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("placement", [(), SHARDED], ids=["replicated", "sharded"])
def test_a_killed_and_a_terminated_pair_end_with_the_weights_of_an_unbroken_one(
    placement, tmp_path
):
    command, run = (*TRAIN, *placement, *OFTEN, "--resume", "--out"), tmp_path / "run"
    together(*command, "whole", cwd=tmp_path)

    with cluster(*command, "run", cwd=tmp_path) as members:
        await_checkpoint(run, members)
        members[1].kill()
        errors = members[0].communicate(timeout=150)[1]
    assert members[0].returncode
    assert "an exchange with the other processes failed: " in errors
    assert "If one of them has died" in errors

    before = fnn.Checkpoints(run / "checkpoints").latest()
    with cluster(*command, "run", cwd=tmp_path) as members:
        await_checkpoint(run, members, before)
        members[1].send_signal(signal.SIGTERM)
        outputs = finish(members, 128 + signal.SIGTERM)
    step = fnn.Checkpoints(run / "checkpoints").latest()
    assert all(f"stopped at step {step} and saved" in errors for _, errors in outputs)

    together(*command, "run", cwd=tmp_path)
    assert_identical(weights(run), weights(tmp_path / "whole"))


@pytest.mark.slow
def test_a_sharded_checkpoint_keeps_its_promises_and_restores_anywhere(tmp_path):
    often = "--set", "train.checkpoint_every=2", "--set", "train.max_to_keep=2"
    together(*SHORT, *SHARDED, *often, "--out", "run", cwd=tmp_path)
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    checkpoints, final = fnn.Checkpoints(Path(run, "checkpoints")), weights(run)["params"]
    folders = sorted(checkpoints.directory.glob("*.shards"))
    assert [folder.stem for folder in folders] == ["000004-step-8", "000005-step-10"]
    assert_identical(checkpoints.restore()["params"], final)

    like = {"params": fnn.parallel.fully_sharded("cpu").put(final)}
    restored = checkpoints.restore(like, only="params")
    assert_identical(restored, like)
    assert restored["params"]["fc"]["weight"].addressable_data(0).shape == (200, 10)

    largest = max(folders[1].rglob("*"), key=lambda path: path.is_file() and path.stat().st_size)
    content = np.fromfile(largest, np.uint8)
    content[len(content) // 2] ^= 1
    content.tofile(largest)
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert checkpoints.restore()["step"] == 8

    python(*SHORT, "--resume", "--out", run, cwd=tmp_path, env=ON_CPU)
    assert_close(weights(run)["params"], final, 1e-4)


@pytest.mark.slow
def test_shares_disagreements_callbacks_and_failed_writes(tmp_path):
    together("-m", "tests.parallel.member", tmp_path, cwd=ROOT)


@pytest.mark.slow
def test_a_signal_during_any_exchange_stops_both_at_the_same_step():
    together("-m", "tests.parallel.signalled", cwd=ROOT)


def test_nothing_is_detected_or_exposed_unless_asked(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", joined := mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    fnn.parallel.initialize("127.0.0.1:1234", 2, 1)
    assert joined.call_args.kwargs["cluster_detection_method"] == "deactivate"
    assert joined.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:1234"
    fnn.parallel.initialize(scheduler="slurm")
    assert joined.call_args.kwargs["cluster_detection_method"] == "slurm"
    for arguments, message in [
        ((), "set FNN_COORDINATOR and FNN_PROCESSES and FNN_PROCESS_INDEX"),
        (("127.0.0.1", 2, 0), "host:port"),
        (("127.0.0.1:1234", 2, 2), "numbered 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fnn.parallel.initialize(*arguments)
    assert joined.call_count == 2


@pytest.mark.parametrize("cause", ["NCCL operation failed: out of memory", "Gloo: peer closed"])
def test_a_failed_collective_keeps_its_cause_in_the_message(cause, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(fnn.ClusterError) as caught, reporting_losses(), reporting_losses():
        raise jax.errors.JaxRuntimeError(cause)
    assert str(caught.value).count(cause) == 1 and "last checkpoint" in str(caught.value)


def test_mutual_tls_is_never_ignored(monkeypatch):
    monkeypatch.setenv("JAX_MTLS_CERT_FILE", "certificate.pem")
    monkeypatch.setattr(jax, "config", mock.Mock(spec=["update"]))  # as in JAX 0.10
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    with pytest.raises(fnn.ClusterError, match="has no mutual TLS"):
        fnn.parallel.initialize("127.0.0.1:1", 2, 0)
