import re

import pytest

from dare_domainbed.data import image_folders
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.manifests import domains_of, list_own
from dare_domainbed.errors import UserError
from dare_domainbed.host import modules
from dare_domainbed.host.patches.datasets import add_own_datasets
from support import data, stock
from support.commands import cli, refusal, table


@pytest.fixture
def manifest(tmp_path):
    root = data.image_folder(tmp_path / "my images")
    files = sorted(root.glob("*/*/*"), reverse=True)
    lines = [f"{f.parts[-3]};{f.relative_to(tmp_path)};{f.parts[-2]};x" for f in files]
    (tmp_path / "list.csv").write_text("\n".join(["Domain;Path;Label;note", *lines, ""]))
    return tmp_path / "list.csv"


def test_a_manifest_lists_what_its_folder_does(manifest):
    manifest.write_text(manifest.read_text().replace("images/a/", "images\\a\\"))
    assert list_own(manifest).images == list_own(manifest.with_name("my images")).images
    assert domains_of(manifest) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("a;gone.png;cat;", r"1 missing file\(s\): gone.png \(line 38\)"),
        ("b;my images/b/../a/cat/0.png;cat;", r"line 38 in b, and line 37 in a"),
    ],
)
def test_a_missing_or_repeated_image_is_named(manifest, line, said):
    manifest.write_text(manifest.read_text() + line)
    with pytest.raises(UserError, match=said):
        list_own(manifest)


@pytest.mark.parametrize(
    ("old", "new", "level", "said"),
    [
        (r"(?m)^(a;.*);cat;", r"\1;cats;", "error", "'cats'"),
        ("0.png;cat;", "0.png;-1;", "error", "-1 would count"),
        (r"(?m)^(a;.*)0.png;cat;", r"\g<1>0.png;#N/A;", "error", "missing value"),
        (r"(?m)^b;", "a-val;", "error", "splits of one domain"),
    ],
)
def test_labels_that_would_become_a_false_class_are_named(manifest, old, new, level, said):
    manifest.write_text(re.sub(old, new, manifest.read_text()))
    finding = faults_of("Mine", list_own(manifest), own=True)[0]
    assert (finding.level, said in finding.text) == (level, True)


@pytest.mark.parametrize(("old", "new"), [(";cat;", ";Cat.;"), ("\nc;", "\nC;")])
def test_a_name_that_is_spelled_two_ways_is_refused(manifest, old, new):
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    [finding] = faults_of("Mine", list_own(manifest), own=True)
    assert (finding.level, repr(new.strip(";\n")) in finding.text) == ("error", True)


@pytest.mark.parametrize("read", [list_own, domains_of])
def test_a_list_of_paths_and_labels_is_pointed_to_the_manifest(tmp_path, read):
    (tmp_path / "list.txt").write_text("a/0.png 0\n")
    with pytest.raises(UserError, match=r"\.csv file with the header path,label,domain"):
        read(tmp_path / "list.txt")


@pytest.mark.domainbed
def test_it_trains_in_the_stock_script_as_its_folder_does(manifest, tmp_path, tiny_backbone):
    image_folders.declare({"Listed": manifest, "Unlisted": manifest.with_name("my images")})
    add_own_datasets(modules.load("datasets"))
    jobs = [
        stock.train(tmp_path / "erm" / name, "ERM", name, tiny_backbone)
        for name in ("Listed", "Unlisted")
    ]
    assert jobs[0]["results"]["loss"] == jobs[1]["results"]["loss"]
    cli(
        "fit-heads",
        "--input_dir",
        tmp_path / "erm",
        "--output_dir",
        tmp_path / "erm",
        "--n_hparams",
        1,
    )
    assert {row["test_env"] for row in table("collect", "--input_dir", tmp_path / "erm")} == {
        *"abc",
        "Avg",
    }

    (tmp_path / "my images/b/dog/3.png").unlink()
    (tmp_path / "spec.toml").write_text(
        'datasets = ["Listed"]\nalgorithms = ["DARE"]\noutput_dir = "o"'
    )
    assert "b/dog/3.png" in refusal("launch", tmp_path / "spec.toml", "--cluster", "local")
