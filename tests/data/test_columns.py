"""Columns are judged by what they hold."""

import csv

import numpy as np
import pytest
from sklearn import datasets

from dare_domainbed.data.feature_files import Columns, read_features, reread_features
from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from support import data

pytestmark = pytest.mark.filterwarnings("ignore:.*names the rows")
N, RANDOM = 300, np.random.RandomState(0)
NOISE = RANDOM.randn(N, 3).astype(np.float32)
Y, DOMAIN = np.arange(N) // 100, np.arange(N) % 3
RISING, SHUFFLED = np.cumsum(RANDOM.randint(1, 4, N)), RANDOM.permutation(N)
COUNTS = {
    "gaps": RISING,
    "falling": -RISING,
    "restarting": np.arange(N) // 3,
    "beyond float32": 10**12 + RISING,
}
GIVEAWAYS = {
    "sparse": np.cumsum(RANDOM.randint(1, 9999, N)),
    "scaled": RISING / 7,
    "fractions": np.cumsum(np.random.RandomState(1).rand(N)),
    "shared by visits": np.arange(N) // 5,
    "class first": 10_000 * Y + RANDOM.randint(5000, size=N),
    "label": 0.5 * Y,
    "one-hot": 1 * (Y == 1),
    "label in each domain": (Y + DOMAIN) % 3,
}
MEASURES = {
    "body_mass_index": 25 + 3 * Y + RANDOM.randn(N),
    "pain_index": Y + RANDOM.randint(8, size=N),
    "income": (40_000 + 9_000 * (Y + RANDOM.randn(N))).round(),
    "far apart": 50 * Y + RANDOM.randn(N),
    "site": DOMAIN,
    "length_mm": 170 + 30 * Y + RANDOM.randint(30, size=N),
    "mass_g": (4_000 * Y + 300 * RANDOM.randn(N)).round(),
    "sorted_mass_g": np.sort((4_000 * Y + 300 * RANDOM.randn(N)).round()),
    "rare": 1 * (np.arange(N) == 7),
}


def table(path, rows=slice(None), y=Y, domain=DOMAIN, **more):
    columns = {"label": y, "domain": domain, **dict(zip("abc", NOISE.T, strict=True)), **more}
    with path.open("w", newline="") as file:
        cells = (np.asarray(values)[rows].tolist() for values in columns.values())
        csv.writer(file).writerows([columns, *zip(*cells, strict=True)])
    return path


@pytest.mark.parametrize("rows", [slice(None), SHUFFLED], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("giveaway", GIVEAWAYS)
def test_a_column_that_gives_the_label_away_is_refused(tmp_path, giveaway, rows):
    path = table(tmp_path / "t.csv", rows, Patient=GIVEAWAYS[giveaway])
    with pytest.raises(UserError, match=r"'Patient'.*--ignore_columns.*--feature_columns"):
        read_features(path)
    np.testing.assert_array_equal(
        read_features(path, Columns(("PATIENT",))).features.X, NOISE[rows]
    )


@pytest.mark.parametrize("rows", [slice(None), SHUFFLED], ids=["sorted", "shuffled"])
@pytest.mark.parametrize("count", COUNTS)
def test_a_column_that_surely_counts_the_rows_is_left_out(tmp_path, count, rows):
    with pytest.warns(UserWarning, match="'Patient' names the rows"):
        found = read_features(table(tmp_path / "t.csv", rows, Patient=COUNTS[count])).features
    np.testing.assert_array_equal(found.X, NOISE[rows])


def patients(n, n_domains):
    """Give 15 shuffled rows for each of `n` patients: the patient, the label and the domain."""
    patient = np.random.RandomState(0).permutation(15 * n) // 15
    return patient, 3 * patient // n, patient % n_domains


def read_beside_noise(tmp_path, values, y, domain):
    X = np.c_[values, np.random.RandomState(0).randn(len(y), 3)]
    np.savez(tmp_path / "f.npz", X=X, y=y, domain=domain)
    return read_features(tmp_path / "f.npz").features


@pytest.mark.parametrize(
    ("n", "n_domains", "block"),
    [
        (60, 3, lambda y, domain: y),
        (15, 3, lambda y, domain: y),
        (60, 15, lambda y, domain: y),
        (60, 3, lambda y, domain: y + 5 * domain),
        (90, 3, lambda y, domain: y + 3 * (domain == 0)),
    ],
    ids=["many", "few", "small domains", "blocks in each domain", "two blocks for a class"],
)
def test_an_id_that_rows_share_is_refused(tmp_path, n, n_domains, block):
    patient, y, domain = patients(n, n_domains)
    ids = 4000 * block(y, domain) + np.random.RandomState(0).permutation(900)[patient]
    with pytest.raises(UserError, match="'0' seems to number the rows"):
        read_beside_noise(tmp_path, ids, y, domain)


@pytest.mark.parametrize("n_domains", [3, 10])
@pytest.mark.parametrize("spread", [10, 5000], ids=["age", "income"])
def test_a_measurement_that_a_patients_rows_share_is_a_feature(tmp_path, n_domains, spread):
    patient, y, domain = patients(60, n_domains)
    values = (spread * (4 + y + np.random.RandomState(0).randn(60)[patient])).round()
    np.testing.assert_array_equal(read_beside_noise(tmp_path, values, y, domain).X[:, 0], values)


def test_a_short_scale_may_separate_the_classes(tmp_path):
    X, y = datasets.load_iris(return_X_y=True)
    petal = (10 * X[:100, 2]).round()
    assert read_beside_noise(tmp_path, petal, y[:100], np.arange(100) % 3).X.shape == (100, 4)


def test_columns_of_arrays_are_named_by_number(tmp_path):
    np.savez(path := tmp_path / "f.npz", X=np.c_[Y, NOISE, RISING], y=Y, domain=DOMAIN)
    with pytest.raises(UserError, match="'4' seems to number the rows"):
        read_features(path, Columns(ignore=("0",)))
    found = read_features(path, Columns(ignore=("0",), features=("4",))).features
    np.testing.assert_array_equal(found.X, np.c_[NOISE, RISING])


def test_a_count_in_each_file_of_a_folder_is_left_out(tmp_path):
    for env in range(3):
        table(tmp_path / f"{env}.csv", env == DOMAIN, visit=np.arange(N) // 3)
    with pytest.warns(UserWarning, match="'visit'"):
        assert read_features(tmp_path).features.X.shape == NOISE.shape
    assert read_features(tmp_path, Columns(("visit",))).features.X.shape == NOISE.shape


@pytest.mark.parametrize("name", MEASURES)
def test_a_measurement_is_a_feature(tmp_path, name):
    found = read_features(table(tmp_path / "t.csv", **{name: MEASURES[name]})).features
    np.testing.assert_array_equal(found.X[:, 3], MEASURES[name].astype(np.float32))


@pytest.mark.parametrize("decimals", [0, 3])
def test_a_file_may_be_sorted_by_a_measurement(tmp_path, decimals):
    random = np.random.RandomState(0)
    age = np.sort(random.uniform(20, 80, N)).round(decimals)
    path = table(tmp_path / "t.csv", y=1 * (age + 8 * random.randn(N) > 50), age=age)
    assert read_features(path).features.X.shape == (N, 4)


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine, datasets.load_digits])
def test_classic_tables_are_read(tmp_path, load):
    X, y = load(return_X_y=True)
    np.savez(tmp_path / "f.npz", X=X, y=y, domain=np.arange(len(y)) % 3)
    assert read_features(tmp_path / "f.npz").features.X.shape == X.shape


def test_many_sparse_columns_are_read(tmp_path):
    random = np.random.RandomState(0)
    X, y = random.rand(4100, 3000) < 0.002, random.randint(2, size=4100)
    np.savez(tmp_path / "f.npz", X=X, y=y, domain=np.arange(len(y)) % 3)
    assert read_features(tmp_path / "f.npz").features.X.shape == X.shape


@pytest.mark.pacs
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["heart", "wisdm", "gas_drift", "landmine"])
def test_real_tables_are_read(name):
    path = data.REAL / f"{name}.npz"
    np.testing.assert_array_equal(read_features(path).features.X, np.load(path)["X"])


@pytest.mark.parametrize("values", [RISING, SHUFFLED, Y, DOMAIN, [f"{n}.jpg" for n in RISING]])
def test_a_column_that_is_an_id_by_name_and_content_is_dropped(tmp_path, values):
    found = read_features(table(tmp_path / "t.csv", image_id=values)).features
    np.testing.assert_array_equal(found.X, NOISE)


@pytest.mark.parametrize(
    ("more", "columns", "said"),
    [
        ({}, Columns(("d",)), "no column 'd'.*It has: a, b, c"),
        ({}, Columns(("a",), ("A",)), "in both"),
        ({"glycemic_idx": 50 + 9 * Y + SHUFFLED % 30}, Columns(), "an id or a measurement"),
        ({"critical_path": 50 + 9 * Y + SHUFFLED % 30}, Columns(), "an id or a measurement"),
        ({"image_quality_index": Y + SHUFFLED % 20}, Columns(), "an id or a measurement"),
        ({"mass_index": ["low", *NOISE[1:, 0]]}, Columns(), "'low' in the column mass_index"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, more, columns, said):
    with pytest.raises(UserError, match=said):
        read_features(table(tmp_path / "t.csv", **more), columns)


def test_stored_heads_find_the_features_that_they_were_fitted_on(tmp_path):
    mass = MEASURES["body_mass_index"]
    path = table(tmp_path / "t.csv", body_mass_index=mass, patient=RISING)
    for X, columns in [(RISING, Columns()), (mass, Columns(("patient",)))]:
        fitted = Features(np.c_[NOISE, X].astype(np.float32), Y, DOMAIN, [*"012"], [*"012"])
        np.testing.assert_array_equal(reread_features(path, columns, fitted.digest()).X, fitted.X)
    assert reread_features(path, Columns(), "another") is None
