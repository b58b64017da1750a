"""Copies, splits taken for domains, and labels that are none."""

import shutil

import numpy as np
import pytest

from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.image_folders import list_images
from dare_domainbed.data.label_sets import naming_fault
from dare_domainbed.errors import UserError
from support import data

X, Y, DOMAIN = data.domains((200, 200, 200))


def read(tmp_path, X=X, y=Y, domain=DOMAIN):
    np.savez(tmp_path / "f.npz", X=X, y=y, domain=domain)
    return read_features(tmp_path / "f.npz").features


def errors(root, **how):
    found = faults_of("Mine", list_images(root), **(how or {"own": True}))
    return " ".join(finding.text for finding in found if finding.level == "error")


@pytest.mark.parametrize("values", [X, (10 * X).round()], ids=["fractions", "whole"])
def test_many_copied_rows_are_refused(tmp_path, values):
    with pytest.raises(
        UserError, match="10% of the rows of 0 are also in other domains, such as 2"
    ):
        read(tmp_path, values[np.r_[:580, :20]])
    with pytest.raises(UserError, match="50% of the rows repeat another"):
        read(tmp_path, values[np.arange(600) // 2 * 2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("levels", "width"), [(3, 2), (2, 12), (4, 4), (5, 6), (40, 2)])
@pytest.mark.parametrize("one_hot", [False, True])
def test_chance_repeats_of_a_discrete_table_are_no_copies(tmp_path, levels, width, one_hot):
    values = np.random.RandomState(0).randint(levels, size=(600, width))
    values = np.eye(levels)[values].reshape(600, -1) if one_hot else values
    assert read(tmp_path, values).X.shape == values.shape


def test_images_copied_between_domains_are_refused(tmp_path):
    assert not errors(data.image_folder(tmp_path))
    for number in range(3):
        shutil.copy(tmp_path / f"a/cat/{number}.png", tmp_path / f"c/cat/copy{number}.png")
    assert "25% of the images of a are also in other domains, such as c" in errors(tmp_path)


@pytest.mark.parametrize(
    "pair",
    ["day_train day_test", "day-tr day-te", "Train_day Val_day", "dayTrain dayDev", "day day.val"],
)
def test_splits_of_one_domain_are_refused(tmp_path, pair):
    names = [*pair.split(), "night"]
    with pytest.raises(UserError, match="splits of one domain"):
        read(tmp_path, domain=np.array(names)[DOMAIN])
    assert "splits of one domain" in errors(data.image_folder(tmp_path / "images", names))


@pytest.mark.parametrize(
    "pair",
    [
        "day_train day_test1",
        "day_train1 day_valid2",
        "day-test-1 day-test-2",
        "DAY.TRAIN DAY.DEV.02",
        "dayTrain dayTestA",
        "daytrain dayval1",
        "day_trainval day_devset",
        "day day_val_1",
        "day_fold0 day_fold1",
        "cam1_train cam1_test2",
        "train test1",
        "train1 test1",
    ],
)
def test_numbered_splits_are_refused(pair):
    fault = naming_fault(dict.fromkeys([*pair.split(), "night"], "ab"))
    assert fault.startswith(f"{pair.replace(' ', ' and ')} seem to be splits")


@pytest.mark.parametrize(
    ("domains", "classes"),
    [
        ("day_train night_test", "cat dog none"),
        ("tr te en", "-2 -1 0 1"),
        ("dev1 dev2", "-1 1"),
        ("NA EU", "a b ?"),
        ("train bus", "+ -"),
        ("contest1 contest2 contest", "0 1 2 5"),
        ("strain_1 strain_2 strain", "0 1 2 9"),
        ("site1_train site2_test", "0 217 482 491 999"),
        ("trainA trainB", "151 152 153 281"),
        ("train1 train2 bus", "1990 2018 2019 2020"),
        ("phone_dev1 phone_dev2", "0 255"),
        ("mri_te30 mri_te60", "-20 0 20"),
        ("interval1 interval2", "1 2 3 other"),
        ("set1 set2 train", "positive unlabeled"),
        ("1 2 3 99", "0 1 10 100"),
    ],
)
def test_ordinary_names_pass(domains, classes):
    assert not naming_fault(dict.fromkeys(domains.split(), classes.split()))


@pytest.mark.parametrize("mark", ["NA", "NaN", "null", "?", "#N/A", "None", "-", ""])
@pytest.mark.parametrize(("key", "values"), [("y", Y), ("domain", DOMAIN)])
def test_a_missing_value_among_numbers_is_refused(tmp_path, mark, key, values):
    with pytest.raises(UserError, match="mark a missing value"):
        read(tmp_path, **{key: np.where(np.arange(600) % 5, values.astype(str), mark)})


@pytest.mark.parametrize("mark", [-1, -9, -99, -100, -999, 77, 255, 999, "unlabeled", "No label"])
def test_a_mark_for_unlabelled_rows_is_refused(tmp_path, mark):
    with pytest.raises(UserError, match=f"The label {mark} would count as a class"):
        read(tmp_path, y=np.array([label if at % 5 else mark for at, label in enumerate(Y)]))


@pytest.mark.parametrize(
    ("classes", "mark"),
    [
        ([0, 1], "255.0"),
        (range(150), "255"),
        ([2018, 2019, 2020], "9999"),
        ([0, 1, 2, 999], "-99"),
        ([10, 20, 30], "-999"),
        (["cat", "dog"], "_Unlabelled"),
    ],
)
def test_such_a_mark_is_found_among_other_labels(classes, mark):
    assert f"label {mark} would" in naming_fault({"day": [mark, *map(str, classes)]})


def test_a_domain_that_shares_no_class_is_refused(tmp_path):
    with pytest.raises(UserError, match="Domain '2' shares no class"):
        read(tmp_path, y=np.where(DOMAIN == 2, 7, Y * DOMAIN))
    data.image_folder(tmp_path / "images", "ab")
    assert "'c'" in errors(data.image_folder(tmp_path / "images", "c", ["cats", "dogs"], seed=1))


def test_folders_that_would_be_printed_under_each_others_names_are_refused(tmp_path):
    data.image_folder(tmp_path, ["Photo", "art", "cartoon", "sketch"])
    assert "Rename them" in errors(tmp_path, own=False, domains=[*"ACPS"])
