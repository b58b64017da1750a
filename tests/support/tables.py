"""CSV files of features, and scikit-learn's own way to encode them."""

import csv

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from support import data

CLASSES = np.array(["ant", "bee", "cow"])


def write(path, columns, rows=slice(None), **dialect):
    with path.open("w", newline="") as file:
        cells = (np.asarray(values, object)[rows] for values in columns.values())
        csv.writer(file, **dialect).writerows([columns, *zip(*cells, strict=True)])
    return path


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


def mixed(sizes=(40, 40, 40, 40)):
    """Give columns with an id, text and empty cells. The last domain has a colour of its own."""
    X, y, domain = data.domains(sizes, width=3)
    random = np.random.RandomState(0)
    colour = np.array(["red", "none", "blue", ""], object)[(y + random.randint(3, size=len(y))) % 4]
    colour[-5:] = "green"
    a, b, c = ((256 * X).round() / 256).T.astype(object)  # float32 holds these exactly.
    b[random.rand(len(y)) < 0.2] = ""
    ids = [f"P{n}" for n in range(len(y))]
    return {
        "id": ids,
        "a": a,
        "colour": colour,
        "b": b,
        "c": c,
        "label": CLASSES[y],
        "domain": np.array(list("ABCDEFGH"))[domain],
    }


def middle_mean(values):
    values = sorted(values)
    while len(values) > 6:
        values = values[1:-1]
    return np.mean(values)


def encoded(columns, training_rows):
    numbers = ([np.nan if cell == "" else cell for cell in columns[name]] for name in "abc")
    cells = np.array([*numbers, columns["colour"]], object).T
    encoder = make_column_transformer(
        (SimpleImputer(strategy=middle_mean, add_indicator=True), [0, 1, 2]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), [3]),
    )
    return encoder.fit(cells[training_rows]).transform(cells).astype(np.float32)


def clinic(sites="ABC", n=60, seed=0):
    """Give a DataFrame whose outcome follows the weight, and the dose a little."""
    random, size = np.random.default_rng(seed), n * len(sites)
    weight, dose = random.normal(75, 12, size).round(1), random.lognormal(0, 0.7, size).round(2)
    is_ill = (weight - 75) / 12 + np.log(dose) / 2 + random.normal(0, 0.3, size) > 0
    columns = {
        "Hospital": np.repeat(list(sites), n),
        "Outcome": np.where(is_ill, "ill", "well"),
        "weight": weight,
        "dose": dose,
        "height": random.normal(170, 9, size).round(),
        "smoker": random.choice(["yes", "no"], size),
    }
    return pd.DataFrame(columns)
