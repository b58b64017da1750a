"""Each row's difference from ERM in a sweep of one trial, with intervals over the test images.

It reads the CSV files in docs/results/pacs_resnet50, which say which images each selected row got
right. Name a finished sweep and a new folder to write such files there, and to read those.
"""

import sys
from pathlib import Path

import numpy as np
import pandas
from scipy.stats import norm

from benchmarks.measure import show
from dare_domainbed import leaderboard, load_predictions

COMMITTED = Path(__file__).parents[2] / "docs" / "results" / "pacs_resnet50"
BASELINES = ("ERM", "ERM-probe", "DARE")


def write_right_images(sweep, folder):
    """Write a file for each held-out domain, with a line for each image of its in split."""
    domains = {}
    for cell in leaderboard(sweep, selection="train_domain", show_hparams=True):
        if cell["test_env"] == "Avg" or cell["mean"] is None:
            continue
        [selected] = cell["selected"]
        found = load_predictions(selected["folder"])
        assert found.step == selected["step"]
        tested = found.split == "in"
        is_right = (found.predicted == found.y)[tested].astype(int)
        images = ["/".join(Path(name).parts[-2:]) for name in found.row_names[tested]]
        columns = domains.setdefault(cell["test_env"], {})
        columns[cell["algorithm"]] = pandas.Series(is_right, images)
    folder.mkdir(exist_ok=True)
    for domain, columns in domains.items():
        table = pandas.DataFrame(columns).sort_index()
        table.to_csv(folder / f"right_{domain}.csv", index_label="image", mode="x")


def read_right_images(folder=COMMITTED):
    tables = {}
    for file in sorted(folder.glob("right_*.csv")):
        tables[file.stem.removeprefix("right_")] = pandas.read_csv(file, index_col="image")
    return tables


def difference(tables, row, baseline):
    """Give the mean over domains of the difference in points, and its 95% interval.

    Each domain's images are taken for an independent sample, and the networks for fixed.
    """
    gains = [100 * (table[row] - table[baseline]) for table in tables]
    mean = np.mean([gain.mean() for gain in gains])
    error = np.sqrt(sum(gain.var() / len(gain) for gain in gains)) / len(gains)
    margin = norm.ppf(0.975) * error
    return mean, mean - margin, mean + margin


def as_text(mean, low, high):
    return rf"{mean:+.1f} \[{low:+.1f}, {high:+.1f}\]"


def main(folder):
    tables = list(read_right_images(folder).values())
    rows = []
    for row in tables[0].columns.drop("ERM"):
        cells = []
        for baseline in BASELINES:
            cells.append("" if row == baseline else as_text(*difference(tables, row, baseline)))
        rows.append([row, *cells])
    show(["Algorithm", *(f"vs {baseline}" for baseline in BASELINES)], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        sweep, folder = map(Path, sys.argv[1:])
        write_right_images(sweep, folder)
        main(folder)
    else:
        main(COMMITTED)
