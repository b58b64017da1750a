"""The HTML report's curves, hparams, costs and protocol say what the records say."""

import html
import math
import re
from xml.etree import ElementTree

import pytest

import dare_domainbed
from dare_domainbed.host import checkout
from support.commands import REPOSITORY, cli
from support.fake_sweeps import AWKWARD, record, write_job, write_row

pytestmark = pytest.mark.domainbed


def evidence(*sweeps, **options):
    return dare_domainbed.leaderboard(sweeps, format="html", **options).document.evidence


def timed(algorithm, trial, draw, validation, test):
    """Give a job's records at steps 0, 100 and 150, whose steps took 36, 18 and 72 seconds."""
    records = []
    for index, (step, seconds) in enumerate([(0, 36.0), (100, 18.0), (150, 72.0)]):
        values = {"in": test[index], "out": validation[index]}
        raw = record(algorithm, [0], step, lambda env, split: values[split], trial=trial, draw=draw)  # noqa: B023
        records.append({**raw, "step_time": seconds})
    return records


@pytest.fixture
def sweep(tmp_path):
    """In each trial, the draw with the best validation accuracy has the worst test accuracy."""
    write_job(tmp_path, timed("ERM", 0, 0, [0.1, 0.8, 0.4], [0.1, 0.2, 0.3]))
    write_job(tmp_path, timed("ERM", 0, 1, [0.1, 0.5, 0.7], [0.9, 0.9, 0.9]))
    write_job(tmp_path, timed("ERM", 1, 0, [0.1, 0.2, 0.3], [0.9, 0.9, 0.9]))
    write_job(tmp_path, timed("ERM", 1, 1, [0.3, 0.4, 0.6], [0.3, 0.4, 0.5]))
    return tmp_path


def test_a_curve_is_the_mean_of_each_trials_draw_with_the_best_validation(sweep):
    [group] = evidence(sweep).sections[0].groups["PACS"]
    curves = [dict(chart.series[0].points) for [chart] in group.lines]
    assert curves[0] == pytest.approx({0: 20, 100: 60, 150: 50})
    assert curves[1] == pytest.approx({0: 20, 100: 30, 150: 40})
    assert curves[2] == {0: 0.5, 100: 0.5, 150: 0.5}


def test_each_job_is_a_point_at_its_best_validation(sweep):
    [group] = evidence(sweep).sections[1].groups["PACS"]
    [[chart]] = group.lines
    assert chart.x_label == "lr"
    points = sorted((x, round(y)) for x, y in chart.series[0].points)
    assert points == [(0.001, 30), (0.001, 80), (0.002, 60), (0.002, 70)]


def test_the_cost_weighs_each_time_by_its_steps_and_counts_no_head_as_free(sweep):
    head = {**record("DARE", [0], 150, 0.5), "source": {"head": "DARE"}}
    write_job(sweep, [head])
    write_job(sweep, [record("ERM", [1], 150, 0.5)])
    rows = {row[1]: row[2:] for row in evidence(sweep).cost.rows}
    # A job took 36 + 100 * 18 + 50 * 72 = 5,436 seconds, or 1.51 hours.
    assert rows == {"ERM": ["5", "6.0 (4 of the jobs)", ""], "DARE": ["1", "not recorded", "1.5"]}


def test_the_protocol_of_domainbeds_own_sweep():
    text = evidence(checkout.root() / "domainbed/misc/test_sweep_data").protocol
    for phrase in (
        "VLCS has 4 domains (C, L, S, V); each domain was held out in turn; further jobs",
        "ERM kept 20% of each domain for validation",
        '"torchvision ResNet-50" for 1001 steps, with 5 checkpoints.',
        "ERM had 2 trials with 2 draws",
        "lr in {2.24e-05, 2.7e-05, 5e-05}",
        '"leave-one-domain-out cross-validation"',
        "The records name no software versions.",
    ):
        assert phrase in text


def test_the_protocol_of_a_launched_sweep():
    text = evidence(REPOSITORY / "tests/golden/release3/selected").protocol
    for phrase in ("45 examples and 3 classes", "best validation accuracy", "torch 2.14.1"):
        assert phrase in text
    assert "/tmp" not in text


def test_the_protocol_gives_a_head_no_learning_rate():
    sentences = evidence(REPOSITORY / "tests/golden/release3/selected").protocol.split(". ")
    with_a_rate = [one for one in sentences if "lr = " in one and "DARE" in one]
    assert with_a_rate
    assert all("stood on networks that had lr = " in one for one in with_a_rate)


def test_the_protocol_claims_nothing_that_the_records_lack(sweep):
    write_job(sweep, [record("IRM", [0], 40, 0.5)])
    write_job(sweep, [record("IRM", [0], 20, 0.5, draw=1)], done=False)
    text = evidence(sweep, selection="oracle").protocol
    for phrase in (
        "the domain A was held out.",
        "ERM trained a network that the records do not name for 151 steps",
        "IRM had 1 trial with 1 draw",
        "IRM had 1 unfinished job left out.",
        'rule "test-domain validation set (oracle)".',
    ):
        assert phrase in text
    for word in ("ResNet", "examples", "in turn", "IRM drew"):
        assert word not in text


def test_many_searches_are_pooled_over_the_rows_that_drew_each_hparam(tmp_path):
    for number in range(7):
        for draw in range(2):
            hparams = {"lr": 1 + number + draw, "own": draw if number == 3 else 9}
            raw = record(f"M{number}", [0], 0, 0.5, draw=draw)
            write_job(tmp_path, [{**raw, "hparams": hparams}])
    text = evidence(tmp_path).protocol
    assert "Taken together, the methods drew lr from 1 to 8. M3 drew own in {0, 1}." in text


def test_the_layout_renames_and_hides_here_too(sweep):
    write_row(sweep, "Secret", 0.5)
    (sweep / "layout.toml").write_text('[rows]\nhide = ["Secret"]\nrename = { ERM = "Plain" }')
    page = cli(
        "collect", "--input_dir", sweep, "--layout", sweep / "layout.toml", "--format", "html"
    )
    after_the_tables = page.out.partition("<h2>Learning curves")[2]
    assert "Plain had 2 trials" in after_the_tables
    assert "Secret" not in after_the_tables
    assert "ERM" not in after_the_tables


def test_odd_names_and_values_give_a_sound_page_that_needs_no_network(tmp_path):
    for name in AWKWARD:
        for draw, (loss, size) in enumerate([(math.nan, None), (1e300, [1]), (math.inf, name)]):
            hparams = {name: size, "lr": 10.0**-draw, "zero": draw * 1e-20}
            records = [record(name, [0], step, 0.5, draw=draw) for step in (0, 10)]
            write_job(tmp_path, [{**raw, "loss": loss, "hparams": hparams} for raw in records])
    page = cli("collect", "--input_dir", tmp_path, "--format", "html").out
    charts = re.findall(r"<svg width.*?</svg>", page)
    assert len(charts) >= 2 + 3 * len(AWKWARD)
    for chart in charts:
        for path in ElementTree.fromstring(chart).iter("path"):
            assert all(0 <= int(number) <= 260 for number in re.findall(r"-?\d+", path.get("d")))
    assert AWKWARD[2] not in page
    assert html.escape(AWKWARD[2]) in page.partition("<h2>Protocol</h2>")[2]
    assert not re.search(r"<script|<link|href=|src=\"(?!data:)", page)


def test_the_protocol_states_a_methods_own_hparams_that_were_not_drawn(tmp_path):
    hparams = {"lr": 0.5, "norm_weight": 0.01, "vit_attn_tune": False}
    write_job(tmp_path, [{**record("Mine", [0], 0, 0.5), "hparams": hparams}])
    assert "Mine had lr = 0.5 and norm_weight = 0.01 in every job." in evidence(tmp_path).protocol
