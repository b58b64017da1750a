"""A sweep that release 3 began goes on under that release's digests and defaults."""

import json
import shutil
from pathlib import Path

import pytest

from dare_domainbed import plugins
from dare_domainbed.checks import stale
from dare_domainbed.checks.context import Preflight
from dare_domainbed.heads import registry
from dare_domainbed.host import code_names, own_algorithms
from dare_domainbed.isolation import isolated
from dare_domainbed.store.results import jobs_in
from dare_domainbed.sweep.editing.stale import SweepContents
from support import stock

pytestmark = pytest.mark.domainbed
GOLDEN = Path(__file__).parents[1] / "golden" / "release3"
PLUGIN = (GOLDEN / "golden_plugin.txt").read_text()
COMMENTED = PLUGIN.replace("The rest of the batch", "The rest").replace(
    "    return Logistic", "    # A comment.\n    return Logistic"
)
EDITED = PLUGIN.replace("C = 0.5", "C = 5").replace("GPU = 12", "GPU = 13")


@pytest.fixture
def sweep(tmp_path):
    weights = shutil.ignore_patterns("*.pkl", "*.safetensors")
    folder = shutil.copytree(GOLDEN / "launched", tmp_path / "sweep", ignore=weights)
    for result in jobs_in(folder):
        if not result.last.source:
            (result.folder / "out.txt").touch()
    return folder


def use(text, folder):
    (folder / "golden_plugin.py").write_text(text)
    plugins.declare(["golden_plugin"], [str(folder)])
    own_algorithms.known_algorithms(["LP-FT"])


def stored(sweep, algorithm):
    return next(result.last for result in jobs_in(sweep) if result.job.algorithm == algorithm)


def test_once_it_is_launched_again_todays_digest_judges_each_edit(sweep, tmp_path):
    names = {folder.name for folder in sweep.iterdir()}
    context = Preflight(algorithms=["LP-FT", "Smoothed", "Child"], sweep=sweep, results=names)
    old = stored(sweep, "Logistic").source.revision
    for text, is_the_same in ((PLUGIN, True), (COMMENTED, True), (EDITED, False), (PLUGIN, True)):
        with isolated():
            use(text, tmp_path)
            today = registry.head_spec("Logistic").revision
            revision = code_names.revision_in(sweep, "Logistic")
            assert revision == (old if is_the_same else today) != (today if is_the_same else old)
            assert code_names.is_current_revision(sweep, "Logistic", old) == is_the_same
            assert code_names.revision_in(tmp_path / "new", "Logistic") == today
            stale_jobs = SweepContents(sweep).stale_jobs(context.algorithms)
            assert bool(stale_jobs) != is_the_same
            code_names.remember_revision(sweep, "Logistic", revision)
            stale.remember_code(context)


def trained(folder, algorithm):
    stock.train(folder, algorithm, steps=1)
    return json.loads((folder / "results.jsonl").read_text())


@pytest.mark.parametrize(
    ("algorithm", "key", "before", "today"),
    [("LP-FT", "freeze_bn", False, True), ("Child", "smoothing", None, 0.1)],
)
def test_a_new_job_beside_old_ones_joins_their_row(sweep, tmp_path, algorithm, key, before, today):
    use(PLUGIN, tmp_path)
    old_code = stored(sweep, algorithm).inputs.code
    with pytest.warns(UserWarning, match=f"keeps that release's defaults for {key}"):
        beside = trained(sweep / "new", algorithm)
    assert (beside["args"]["dare_inputs"]["code"], beside["hparams"].get(key)) == (old_code, before)
    alone = trained(tmp_path / "fresh" / "new", algorithm)
    assert alone["hparams"][key] == today
    assert alone["args"]["dare_inputs"]["code"] != old_code
