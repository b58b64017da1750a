"""Rows that differ in more than their algorithms must say so."""

from itertools import product

import pytest

from support import stock
from support.commands import cli, leaderboard
from support.fake_sweeps import record, write_job, write_row

pytestmark = pytest.mark.domainbed


def report(folder, *flags):
    return cli("collect", "--input_dir", folder, "--selection", "train_domain", *flags)


def write_heads(folder, algorithm, **source):
    source = {"fine_tuned": False, "data": "d", "sha256": "w", "backbone_draws": 1, **source}
    for env in range(4):
        write_job(folder, [{**record(algorithm, [env], 0, 0.5), "source": source}])


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ({}, ""),
        ({"data": "other"}, "different images or labels"),
        ({"sha256": "other"}, "different weights"),
        ({"backbone_draws": 20}, "rows differ in backbone_draws"),
    ],
)
def test_heads_from_different_sources_get_a_warning(tmp_path, source, said):
    write_heads(tmp_path, "DARE")
    write_heads(tmp_path, "ERM-probe", **source)
    warned = report(tmp_path).err
    assert said in warned if said else not warned


def test_different_training_gets_a_warning_and_a_rows_own_hparams_a_note(tmp_path):
    write_row(tmp_path, "ERM", 0.75)
    write_row(tmp_path, "DARE", 0.5, hparams='{"dare_penalty": 0}')
    printed = report(tmp_path)
    assert ("runs of DARE have dare_penalty=0." in printed.out, printed.err) == (True, "")
    write_row(tmp_path, "CORAL", 0.5, hparams='{"data_augmentation": false}')
    assert "rows differ in data_augmentation" in report(tmp_path).err


def test_an_average_over_different_backbones_gets_a_warning(tmp_path):
    write_row(tmp_path, "ERM", 0.75)
    write_row(tmp_path, "ERM", 0.75, dataset="ColoredMNIST", n_envs=3)
    assert not report(tmp_path).err
    write_row(tmp_path, "ERM", 0.75, dataset="VLCS", hparams='{"timm_backbone": "vit"}')
    assert "joins datasets that differ in backbone" in report(tmp_path).err


def test_a_difference_over_fewer_trials_than_the_average_says_so(tmp_path):
    for algorithm in ("ERM", "CORAL"):
        write_row(tmp_path, algorithm, 0.7)
    assert "only the trials shared" not in report(tmp_path, "--baseline", "ERM").out
    write_row(tmp_path, "ERM", 0.9, trial=1)
    assert "CORAL uses only the trials shared" in report(tmp_path, "--baseline", "ERM").out


def test_bare_names_that_stand_for_different_runs_get_a_warning(tmp_path):
    for algorithm, lengths in (("ERM", (101, 201)), ("CORAL", (201, 301))):
        for steps in lengths:
            write_row(tmp_path, algorithm, 0.5, steps=steps)
    assert "rows differ in steps" in report(tmp_path, "--include_unfinished").err


def test_a_search_inside_a_draw_is_counted(tmp_path):
    write_heads(tmp_path, "DARE")
    assert "Inside each draw" not in report(tmp_path).out
    write_heads(tmp_path, "Searching", inner_fits=12)
    assert "of Searching, the head chooses among 12 candidates" in report(tmp_path).out


def test_a_note_says_what_a_head_that_adapts_chose_in_the_selected_runs(tmp_path):
    for env, draw in product(range(4), range(2)):
        choice = "never selected" if draw else "centre" if env == 2 else "self-train"
        line = record("Adaptive-probe", [env], 0, 0.4 if draw else 0.5, draw=draw)
        write_job(tmp_path, [{**line, "uses_test_inputs": True, "source": {"choice": choice}}])
    assert report(tmp_path).out.splitlines()[-2:] == [
        'Adaptive-probe chose "self-train" in 3 of 4 selected runs, with test domain A, C, S.',
        'Adaptive-probe chose "centre" in 1 of 4 selected runs, with test domain P.',
    ]


def test_a_search_inside_a_job_of_the_stock_route_is_counted_too(tmp_path):
    stock.train(tmp_path / "job", "Ensemble-probe", steps=2, hparams={"batch_size": 16})
    assert "chooses among 14 candidates" in report(tmp_path).out


def write_trained(folder, algorithm, freeze_bn):
    for env in range(4):
        line = record(algorithm, [env], 0, 0.5)
        write_job(folder, [{**line, "hparams": {"freeze_bn": freeze_bn}}])


def test_the_table_says_that_lp_ft_freezes_batch_norm_beside_rows_that_do_not(tmp_path):
    write_trained(tmp_path, "LP-FT", True)
    assert "freeze_bn" not in report(tmp_path).out
    write_trained(tmp_path, "ERM", False)
    printed = report(tmp_path)
    assert "Batch norm is frozen (freeze_bn) in LP-FT, but not in ERM." in printed.out
    assert not printed.err
    write_trained(tmp_path, "CORAL", True)
    assert "rows differ in freeze_bn" in report(tmp_path).err


def test_heads_of_two_recipes_share_no_row_and_no_silent_average(tmp_path):
    def write_recipe(recipe, accuracy, **job):
        for env in range(4):
            line = record("Ensemble-probe", [env], 0, accuracy, **job)
            fit = {"rows": 9, "recipe": recipe}
            write_job(tmp_path, [{**line, "source": {"fine_tuned": False}, "dare_fit": fit}])

    write_recipe(0, 0.25)
    write_recipe(1, 0.5, dataset="VLCS")
    assert "joins datasets that differ in recipe" in report(tmp_path).err
    write_recipe(1, 0.75, trial=1)
    assert "earlier form of its method" in report(tmp_path).err
    means = leaderboard(tmp_path, flags=["--datasets", "PACS"])
    assert (means["Ensemble-probe", "A"], means["Ensemble-probe (recipe=0)", "A"]) == (75, 25)
