import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from support.commands import cli, leaderboard, refusal, table
from support.fake_sweeps import AWKWARD, write_row

pytestmark = pytest.mark.domainbed
ERM, DARE = [0.70, 0.72, 0.71], [0.73, 0.76, 0.72]


@pytest.fixture
def collect(tmp_path):
    for trial in range(3):
        write_row(tmp_path / "sweep", "ERM", ERM[trial], trial=trial)
        write_row(tmp_path / "sweep", "DARE", DARE[trial], trial=trial)
    return ["collect", "--input_dir", tmp_path / "sweep", "--selection", "train_domain"]


@pytest.fixture
def awkward(tmp_path):
    for name in AWKWARD:
        write_row(tmp_path / "sweep", name, 0.5, dataset="ColoredMNIST", n_envs=3)
    return ["collect", "--input_dir", tmp_path / "sweep", "--show_hparams", "--baseline", "IB_ERM"]


def test_rows_are_ranked_marked_and_counted(collect):
    _, _, _, first, second, *notes = cli(*collect).out.splitlines()
    assert first.split() == ["DARE", *["73.7", "+/-", "1.0", "*"] * 5, "3", "1"]
    assert second.split() == ["ERM", *["71.0", "+/-", "0.5"] * 5, "3", "1"]
    assert "reduced protocol" in notes[-1]


def test_the_csv_is_long_and_unrounded(collect):
    row = table(*collect)[0]
    assert ",".join(row).startswith("selection,dataset,algorithm,test_env,mean,stderr,n_trials")
    assert float(row["mean"]) == pytest.approx(100 * np.mean(DARE), abs=1e-10)
    assert float(row["stderr"]) == pytest.approx(100 * np.std(DARE) / np.sqrt(3), abs=1e-10)


def test_the_baseline_gives_scipys_paired_test(collect):
    row = table(*collect, "--baseline", "ERM")[4]
    judge = stats.ttest_rel(100 * np.array(DARE), 100 * np.array(ERM))
    found = [float(row[key]) for key in ("difference_low", "difference_high", "p_value")]
    assert found == pytest.approx([*judge.confidence_interval(), judge.pvalue])
    assert "Did you mean 'ERM'" in refusal(*collect, "--baseline", "erm")


def test_one_trial_has_no_error_bar_and_no_test(awkward):
    printed = cli(*awkward).out
    assert "+/-" not in printed
    assert "too few trials" in printed


def test_filters(collect, tmp_path):
    write_row(tmp_path / "sweep", "DARE", 0.5, dataset="VLCS")
    rows = table(*collect, "--algorithms", "DARE", "--datasets", "VLCS")
    assert {(row["dataset"], row["algorithm"]) for row in rows} == {("VLCS", "DARE")}
    assert "Did you mean 'PACS'" in refusal(*collect, "--datasets", "pacs")


def test_published_rows_are_marked_and_another_backbone_is_named(collect, tmp_path):
    assert leaderboard(collect[2], flags=["--published"])["CORAL (published)", "Avg"] == 86.2
    assert not cli(*collect, "--published").err
    assert "no runs of MMD" in refusal(*collect, "--published", "--algorithms", "MMD")
    write_row(tmp_path / "sweep", "VREx", 0.5, steps=101)
    assert "Your runs used steps=101" in cli(*collect, "--published").err
    write_row(tmp_path / "sweep", "IRM", 0.5, hparams='{"resnet18": true, "freeze_bn": false}')
    assert (
        "not frozen (freeze_bn), steps=101, the backbone torchvision ResNet-18"
        in cli(*collect, "--published").err
    )


def test_show_hparams_names_the_run_behind_a_cell(collect):
    winners = write_row(collect[2], "DARE", 0.9, trial=1, draw=4)
    rows = json.loads(cli(*collect, "--show_hparams", "--format", "json").out)["rows"]
    chosen = rows[2]["selected"][1]
    assert (chosen["folder"], chosen["step"]) == (str(winners[2]), 100)
    assert chosen["hparams"] == {"lr": 0.005}


def test_names_from_records_reach_the_report_as_text(awkward):
    rows = table(*awkward)
    assert {row["algorithm"] for row in rows} == {"'=cmd()", AWKWARD[0], *AWKWARD[2:]}
    assert rows[0]["test_env"] == "+90%"


def test_files_are_written_but_never_over_results(collect, tmp_path):
    cli(*collect, "--output", tmp_path / "table.md", "--plot", tmp_path / "plot.png")
    assert (tmp_path / "table.md").read_text().startswith("### PACS")
    with Image.open(tmp_path / "plot.png") as plot:
        assert (0, 114, 178) in {colour for _, colour in plot.convert("RGB").getcolors(1 << 24)}
    results = next(collect[2].glob("*/results.jsonl"))
    assert "will not be overwritten" in refusal(*collect, "--output", results)
    assert "must end in" in refusal(*collect, "--plot", tmp_path / "plot.doc")
