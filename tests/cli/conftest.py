import shlex

import pytest

from fnn.cli.commands import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Returns its output, or its errors if it `fails`."""
    monkeypatch.chdir(tmp_path)

    def run(command, fails=False, errors=False):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        return err if fails or errors else out

    return run
