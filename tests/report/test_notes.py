"""Each note is given once, is short, and says which tables it is true of."""

import json
import re
import shutil

import pytest

from support.commands import cli, table
from support.fake_sweeps import write_row

pytestmark = pytest.mark.domainbed


def notes(folder, *flags):
    report = json.loads(cli("collect", "--input_dir", folder, *flags, "--format", "json").out)
    return [note for of_table in report["notes"].values() for note in of_table] + report["warnings"]


def test_a_note_is_given_once_and_names_its_tables_unless_it_holds_in_all(tmp_path):
    for dataset, penalty in (("PACS", 0), ("VLCS", 1)):
        write_row(tmp_path, "ERM", 0.5, dataset=dataset)
        write_row(tmp_path, "CORAL", 0.5, dataset=dataset, hparams='{"mmd_gamma": 2}')
        write_row(tmp_path, "DARE", 0.5, dataset=dataset, hparams=f'{{"dare_penalty": {penalty}}}')
    found = notes(tmp_path, "--baseline", "ERM")
    assert len(found) == len(set(found))
    assert sum("reduced protocol" in note for note in found) == 1
    assert [note for note in found if "The runs of" in note] == [
        "The runs of CORAL have mmd_gamma=2.",
        "PACS: The runs of DARE have dare_penalty=0.",
        "VLCS: The runs of DARE have dare_penalty=1.",
    ]
    found = notes(tmp_path, "--selection", "oracle", "leave_one_out", "--datasets", "PACS")
    [empty] = [note for note in found if "X for" in note]
    assert empty.startswith("leave_one_out selection: There is an X for CORAL, DARE, ERM on A, C")


def test_no_note_grows_with_the_rows_or_their_settings(tmp_path):
    for number in range(20):
        hparams = {"lr": number, **{f"setting{n}": 9 * f"value{number}" for n in range(20)}}
        for algorithm in ("ERM", f"Method{number}"):
            jobs = write_row(tmp_path, algorithm, 0.5, hparams=json.dumps(hparams))
        shutil.rmtree(jobs[0])
    assert max(map(len, notes(tmp_path, "--baseline", "ERM"))) < 400


def test_domains_that_no_run_holds_out_are_not_called_missing(tmp_path):
    for dataset in ("PACS", "VLCS"):
        for job in write_row(tmp_path, "ERM", 0.5, dataset=dataset)[:2]:
            shutil.rmtree(job)
    assert "PACS: No run tests on A, C, so there is no result there and no Avg." in notes(tmp_path)
    for style in ("text", "csv"):
        printed = cli("collect", "--input_dir", tmp_path, "--format", style)
        assert not re.search("missing|X for|launch", printed.out + printed.err)


def test_a_label_leaves_the_backbone_to_its_column_and_each_row_can_still_be_named(tmp_path):
    vit, swin = {"timm_backbone": "vit"}, {"timm_backbone": "swin"}
    for percent, hparams in {80: {}, 70: swin, 60: vit, 50: {**vit, "lr": 0.1}}.items():
        write_row(tmp_path / "sweep", "ERM", percent / 100, hparams=json.dumps(hparams))
    command = ["collect", "--input_dir", tmp_path / "sweep", "--selection", "oracle"]

    def first_columns(*flags):
        return [re.split("  +", line)[:2] for line in cli(*command, *flags).out.splitlines()[3:7]]

    assert first_columns() == [
        ["ERM", "torchvision ResNet-50"],
        ["ERM", "swin"],
        ["ERM (lr=default)", "vit"],
        ["ERM (lr=0.1)", "vit"],
    ]
    rows = table(*command, "--baseline", "ERM (backbone=swin)")[::5]
    assert [row["difference"] for row in rows] == ["10.0", "", "-10.0", "-20.0"]
    (layout := tmp_path / "layout.toml").write_text('columns.hide = "Backbone"')
    labels = [label for label, _ in first_columns("--layout", layout)]
    assert labels == [row["algorithm"] for row in rows]
    assert len(set(labels)) == 4
