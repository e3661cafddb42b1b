"""The default table config beside scikit-learn's scores: `python -m benchmarks.tables FOLDER`.

The folder has CSV files and a `baselines.json`, with the `target` and `score` of each, and what a
`linear` model and `boosting` get on every fourth row. Further arguments go to `fnn train`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def fnn(*arguments: object) -> str:
    command = [sys.executable, "-m", "fnn", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


folder, gaps = Path(sys.argv[1]), []
for name, known in json.loads((folder / "baselines.json").read_text()).items():
    header, *rows = (folder / name).read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as scratch:
        train, test, run = (Path(scratch, part) for part in ("train.csv", "test.csv", "run"))
        train.write_text(header + "".join(row for i, row in enumerate(rows, 1) if i % 4))
        test.write_text(header + "".join(rows[3::4]))
        start = time.perf_counter()
        fnn("train", "--data", train, "--target", known["target"], "--out", run, *sys.argv[2:])
        seconds = time.perf_counter() - start
        score = json.loads(fnn("eval", run, test, "--json"))[known["score"]]
    gaps.append(score - (best := max(known["linear"], known["boosting"])))
    print(
        f"{name:22} {known['score']:8} {score:.3f} beside {best:.3f}, in {seconds:.0f} s",
        flush=True,
    )
print(f"on average {statistics.mean(gaps):+.4f} beside the better baseline")
