"""The time to read large tables, and the memory to train on a streamed folder of images."""

import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
from PIL import Image

NUMBERS = [f"round(random() * 1000, 3) AS x{i}" for i in range(20)]
KINDS = {
    "numbers": [*NUMBERS, *(f"(random() * 50)::INT AS n{i}" for i in range(9))],
    "all kinds": [
        *NUMBERS[2:],
        *(
            f"if(random() < 0.1, 'NA', round(random() * 1e4, 2)::VARCHAR) AS gaps{i}"
            for i in range(2)
        ),
        *(f"'kind ' || (random() * 7)::INT AS kind{i}" for i in range(5)),
        "random() < 0.5 AS flag",
        "DATE '2020-01-01' + (random() * 2000)::INT AS day",
        "format('${:,}', (random() * 1e5)::INT) AS price",
        "md5(range::VARCHAR) AS word",
    ],
}
# The peak is printed in MiB.
PEAK = "import atexit, resource; atexit.register(lambda: print(resource.getrusage(0)[2] // 1024)); "


def peak_of(code: str, *arguments: object) -> list[str]:
    command = [sys.executable, "-W", "ignore", "-c", PEAK + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def tables(folder: Path) -> None:
    read = "import fnn, sys, time, duckdb; t = time.time(); fnn.data.read_table(sys.argv[1], 'y'); "
    for kind, columns in KINDS.items():
        for rows in (100_000, 1_000_000):
            query = f"SELECT {', '.join(columns)}, random() AS y FROM range({rows})"
            duckdb.sql(query).write_csv(str(path := folder / "table.csv"))
            seconds, peak = peak_of(read + "print(time.time() - t)", path)
            size = path.stat().st_size / 1e6
            print(f"{rows:,} rows of {kind}, {size:.0f} MB: {float(seconds):.1f} s, {peak} MiB")


def images(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for count in (1000, 10_000):
        for i in range(count):
            (folder / f"photos/{i % 2}").mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"photos/{i % 2}/{i}.jpg")
        keys = "data.shape=[224,224,3]", "data.stream=true", "model.name=linear", "train.epochs=1"
        command = ["train", "--data", folder / "photos", "--out", folder / f"run{count}"]
        peak = peak_of("import fnn.__main__", *command, *(f"--set={key}" for key in keys))[-1]
        print(f"{count:,} images, {count * 224 * 224 * 3 / 2**20:.0f} MiB once decoded: {peak} MiB")


with tempfile.TemporaryDirectory() as scratch:
    for part in sys.argv[1:] or ("tables", "images"):
        {"tables": tables, "images": images}[part](Path(scratch))
