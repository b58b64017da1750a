"""A finished row stays as it is. One that grows is fitted whole, by today's recipe."""

import json
from pathlib import Path

import numpy as np
import pytest

from dare_domainbed import fit_heads, launch
from dare_domainbed.checks import catalog
from dare_domainbed.errors import UserError
from dare_domainbed.notices import Finding
from dare_domainbed.store.results import jobs_in
from support import data
from support.commands import records, table
from support.planned import launch_in_this_process

pytestmark = [pytest.mark.domainbed, pytest.mark.filterwarnings("ignore:.*_dare/replaced")]
SWEEP = Path("runs")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        X, y, domain = data.domains(sizes=(60, 60, 60))
        np.savez(f"{name}.npz", X=X + seed, y=y, domain=domain)


def by_flags(output=SWEEP, **options):
    fit_heads(output_dir=output, test_envs=0, single_test_envs=True, **options)


def by_spec(output=SWEEP, hparams=(), **keys):
    lines = [f"{key} = {value!r}" for key, value in keys.items()]
    lines += [f"hparams.{key} = {value!r}" for key, value in dict(hparams).items()]
    Path("spec.toml").write_text("\n".join(["test_envs = 0", *lines]))
    launch_in_this_process("spec.toml", output_dir=output)


def forget_recipes(**more):
    """Make the heads look as they did before records had a recipe."""
    for file in SWEEP.glob("*/results.jsonl"):
        record = json.loads(file.read_text().splitlines()[0])
        if "source" in record:
            record["dare_fit"].pop("recipe", None)
            record["dare_inputs"].update(more)
            file.write_text(json.dumps(record) + "\n")


def set_aside():
    return sorted(head.job.algorithm for head in jobs_in(SWEEP / "_dare/replaced"))


FIRST = {"features": ["a.npz"], "algorithms": ["DARE", "ERM-probe"], "n_trials": 1, "n_hparams": 2}


@pytest.mark.parametrize("fit", [by_flags, by_spec])
@pytest.mark.parametrize(
    "more", [{"n_trials": 2}, {"n_hparams": 3}, {"features": ["a.npz", "b.npz"]}]
)
def test_a_row_that_grows_is_fitted_whole(fit, more):
    fit(**FIRST)
    forget_recipes()
    before = records(SWEEP)
    fit(**FIRST)
    assert (records(SWEEP), set_aside()) == (before, [])
    fit(**{**FIRST, **more})
    assert set_aside() == ["DARE", "DARE"]
    assert records(SWEEP / "_dare/replaced").items() <= before.items()
    fit("fresh", **{**FIRST, **more})
    assert records(SWEEP) == records(Path("fresh"))


@pytest.mark.parametrize("fit", [by_flags, by_spec])
def test_another_row_or_a_stated_prior_sets_nothing_aside(fit):
    stated = {**FIRST, "hparams": {"dare_prior": "uniform"}}
    fit(**FIRST)
    fit(**stated)
    forget_recipes()
    fit(**{**FIRST, "algorithms": ["DARE", "DARE-JIT"]})
    fit(**{**stated, "n_trials": 2})
    assert set_aside() == []


def test_a_probe_on_features_that_were_not_scaled_up_is_of_an_earlier_recipe():
    by_flags(**FIRST)
    forget_recipes(warnings=["The features' total variance is only 1e-06."])
    by_flags(**FIRST)
    assert set_aside() == []
    by_flags(**{**FIRST, "n_trials": 2})
    assert set_aside() == ["DARE", "DARE", "ERM-probe", "ERM-probe"]


def test_a_row_that_was_left_with_two_recipes_is_mended_by_the_next_launch():
    by_spec(**{**FIRST, "n_trials": 2})
    whole = records(SWEEP)
    newer = next(head.folder for head in jobs_in(SWEEP) if head.job.algorithm == "DARE")
    newer.rename("newer")
    forget_recipes()
    Path("newer").rename(newer)
    found = launch("spec.toml", output_dir=SWEEP, dry_run=True)
    assert (found.n_heads_to_refit, found.n_done, set_aside()) == (3, 0, [])
    launch_in_this_process("spec.toml", output_dir=SWEEP)
    assert records(SWEEP) == whole


def test_heads_whose_backbone_is_gone_are_not_set_aside():
    keys = {"datasets": "DebugDigits", "algorithms": "DARE", "steps": 2, "backbone_draws": 1}
    by_spec(n_trials=1, n_hparams=1, **keys)
    forget_recipes()
    [checkpoint] = SWEEP.glob("*/model.pkl")
    checkpoint.unlink()
    with pytest.warns(UserWarning, match="Newer heads get a row of their own"):
        by_spec(n_trials=2, n_hparams=1, **keys)
    assert set_aside() == []
    rows = table("collect", "--input_dir", SWEEP)
    assert len({row["full_name"] for row in rows if row["full_name"].startswith("DARE")}) == 2


def test_a_launch_that_is_refused_sets_nothing_aside(monkeypatch):
    by_spec(**FIRST)
    forget_recipes()
    monkeypatch.setattr(catalog, "BEFORE_LAUNCH", [lambda _: [Finding("error", "No GPU.")]])
    with pytest.raises(UserError, match="No GPU"):
        by_spec(**{**FIRST, "n_trials": 2})
    assert set_aside() == []
