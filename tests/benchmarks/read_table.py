"""Reading a large CSV file with all its checks, and how `fit` and `predict` grow with a table.

    python -m benchmarks.read_table PYTHON   # beside an interpreter that has another version
    python -m benchmarks.read_table          # at ten times the rows, and the columns

Times are those of the processor, after the imports.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import fresh_process, show

_READ = """
import sys, time, warnings
from pathlib import Path
from dare_domainbed.data.feature_files import read_features
warnings.simplefilter("ignore")
read_features(Path(sys.argv[1]).with_name("small.csv"))
start = time.process_time()
features = read_features(Path(sys.argv[1])).features
print(time.process_time() - start, features.digest())
"""
_FIT_AND_PREDICT = """
import sys, time, warnings
from dare_domainbed import fit, predict
warnings.simplefilter("ignore")
start = time.process_time()
model = fit(sys.argv[1], head="ERM-probe", hparams={"head_l2": 0.01})
fitted = time.process_time()
predict(model, sys.argv[1], output=sys.argv[1] + str(start))
print(fitted - start, time.process_time() - fitted)
"""


def table(n_rows, n_columns, kind="mixed"):
    """Give floats of a type, or else a mix of whole numbers, decimals with gaps, and categories."""
    random = np.random.default_rng(0)
    y = random.integers(3, size=n_rows)
    X = random.normal(size=(n_rows, n_columns)) + random.normal(size=(3, n_columns))[y] / 3
    columns = {"label": np.array(["ant", "bee", "cow"])[y], "domain": np.arange(n_rows) % 3}
    for place, values in enumerate(X.T):
        if kind != "mixed":
            values = values.astype(kind)
        elif place % 10 == 0:
            values = np.array(["low", "middle", "high"])[np.digitize(values, [-0.5, 0.5])]
        elif place % 3 == 0:
            values = (50 + 15 * values).astype(int)
        else:
            values = np.where(random.random(n_rows) < 0.02, np.nan, values.round(3))
        columns[f"x{place}"] = values
    return pd.DataFrame(columns)


def read_in(python, path):
    words = [python, "-c", _READ, path]
    printed = subprocess.run(words, capture_output=True, text=True, check=True, cwd=path.parent)
    seconds, digest = printed.stdout.split()
    return float(seconds), digest


def beside(other, folder):
    rows = []
    for n_rows, n_columns, kind in [
        (100_000, 40, "mixed"),
        (50_000, 100, "float64"),
        (10_000, 512, "float64"),
        (10_000, 512, "float32"),
    ]:
        table(n_rows, n_columns, kind).to_csv(path := folder / "large.csv", index=False)
        turns = [(read_in(sys.executable, path), read_in(other, path)) for _ in range(3)]
        (ours, digest), (theirs, their_digest) = map(min, zip(*turns, strict=True))
        name = f"{n_rows:,} x {n_columns}, {kind}"
        rows.append(
            [name, path.stat().st_size / 1e6, ours, theirs, theirs / ours, digest == their_digest]
        )
    show(["table", "MB", "seconds", "the other's", "ratio", "same digest"], rows)


def growth(folder):
    rows = []
    for n_rows, n_columns in [(100, 10), (10_000, 30), (100_000, 30), (10_000, 300)]:
        table(n_rows, n_columns).to_csv(path := folder / "large.csv", index=False)
        _, gigabytes, printed = fresh_process("-c", _FIT_AND_PREDICT, path)
        rows.append([n_rows, n_columns, *map(float, printed.split()), gigabytes])
    show(["rows", "columns", "fit (s)", "predict (s)", "peak GB"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        table(100, 5).to_csv(Path(name, "small.csv"), index=False)
        if sys.argv[1:]:
            beside(sys.argv[1], Path(name))
        else:
            growth(Path(name))
