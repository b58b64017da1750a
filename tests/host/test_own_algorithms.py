"""Algorithms that are added from outside DomainBed: the manual's example, and LP-FT."""

import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from dare_domainbed import LinearProbe, register_algorithm
from dare_domainbed.errors import UserError
from dare_domainbed.host import modules, own_algorithms
from dare_domainbed.host.training import loaders, lp_ft
from dare_domainbed.sources import recorded_plugins
from dare_domainbed.store import launches
from dare_domainbed.store.results import read_finished
from support import data, fake_sweeps, stock
from support.commands import REPOSITORY, leaderboard, python, records, refusal, wait_for

pytestmark = pytest.mark.domainbed
PAGE = (REPOSITORY / "docs" / "reference" / "adding-a-head.md").read_text()
*_, ALGORITHM, SLOW_ERM = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
[_, SPEC] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)


def command(*words, **options):
    """A plugin stays imported, so it gets a process of its own."""
    return python("-m", "dare_domainbed", *words, **options)


@pytest.fixture
def algorithms(monkeypatch):
    """Forget what a test registers."""
    module = modules.load("algorithms")
    before = set(vars(module))
    monkeypatch.setattr(module, "ALGORITHMS", list(module.ALGORITHMS))
    monkeypatch.setattr(own_algorithms, "_SPECS", dict(own_algorithms._SPECS))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield module
    for name in vars(module).keys() - before:
        delattr(module, name)


@pytest.mark.slow
def test_the_stock_sweep_runs_a_plugins_algorithm(tmp_path, tiny_backbone):
    (tmp_path / "my_algorithm.py").write_text(ALGORITHM)
    images = data.image_folder(tmp_path / "images", "ab")
    os.environ.update(
        DARE_DOMAINBED_PLUGINS="my_algorithm",
        DARE_DOMAINBED_DATASETS=f"Pets={images}",
        PYTHONPATH=str(tmp_path),
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    )
    before = stock.checkout_files()
    python(
        *("-m", "domainbed.scripts.sweep", "launch", "--algorithms", "Smoothed", "--steps", 3),
        *("--datasets", "Pets", "--data_dir", ".", "--output_dir", tmp_path / "out"),
        *("--n_trials", 1, "--n_hparams", 1, "--single_test_envs", "--skip_confirmation"),
        *("--command_launcher", "local", "--hparams", json.dumps(tiny_backbone)),
    )
    del os.environ["DARE_DOMAINBED_PLUGINS"]
    assert leaderboard(tmp_path / "out").keys() == {("Smoothed", e) for e in ("a", "b", "Avg")}
    assert {job[0]["hparams"]["smoothing"] for job in records(tmp_path / "out").values()} == {0.1}
    assert stock.checkout_files() == before


@pytest.mark.slurm
def test_a_plugins_algorithm_is_preempted_and_gets_its_heads(slurm, tmp_path):
    assert len(ALGORITHM.splitlines()) < 20
    plugin, spec, sweep = tmp_path / "my_algorithm.py", tmp_path / "spec.toml", tmp_path / "sweep"
    plugin.write_text(ALGORITHM)
    shutil.copy(Path(data.__file__).with_name("interruptions.py"), tmp_path)
    spec.write_text(SPEC + "test_envs = [0]\nsteps = 41\ncheckpoint_freq = 15\n")
    os.environ["DARE_DOMAINBED_PLUGINS"] = "interruptions"
    before = stock.checkout_files()
    assert "1 run(s) launched" in command("launch", spec, "--output_dir", sweep).out
    del os.environ["DARE_DOMAINBED_PLUGINS"]
    job = wait_for(lambda: list(sweep.glob("*/training")))[0].parent
    slurm.preempt()
    slurm.drain()
    assert list(map(int, (job / "steps").read_text().split())) == [*range(21), *range(16, 41)]
    scores = leaderboard(sweep)
    assert {name for name, _ in scores} == {"Smoothed", "Smoothed+DARE"}
    assert scores["Smoothed+DARE", "0"] > 50
    assert stock.checkout_files() == before

    more = ["--input_dir", sweep, "--output_dir", sweep, "--backbones", "Smoothed"]
    command("fit-heads", *more, "--algorithms", "ERM-probe", "--n_hparams", 1)
    assert leaderboard(sweep)["Smoothed+ERM-probe", "0"] > 50

    plugin.write_text(ALGORITHM.replace("loss.backward()", "(2 * loss).backward()"))
    edited = command("launch", spec, "--output_dir", sweep, status=2).err
    assert "The code of Smoothed has changed" in edited


def test_a_search_space_replaces_one_range_and_keeps_the_other_draws(algorithms):
    exec(SLOW_ERM, {"register_algorithm": register_algorithm, "ERM": algorithms.ERM})
    register_algorithm("MyIRM", type("MyIRM", (algorithms.IRM,), {}), {})
    registry = modules.load("hparams_registry")
    assert registry.default_hparams("ERM-slow", "PACS")["lr"] == 1e-5
    rates = set()
    for seed in range(20):
        ours, plain = (registry.random_hparams(one, "PACS", seed) for one in ("ERM-slow", "ERM"))
        assert ours == {**plain, "lr": ours["lr"]}
        rates.add(ours["lr"])
    assert len(rates) == 20
    assert 1e-6 <= min(rates) < max(rates) <= 10**-4.5
    assert registry.random_hparams("MyIRM", "PACS", 1) == registry.random_hparams("IRM", "PACS", 1)


@pytest.mark.parametrize("name", ["CORAL", "DARE", "Adaptive-probe", "LP-FT", "torch"])
def test_a_name_that_is_taken_is_refused(algorithms, name):
    with pytest.raises(UserError, match=f"'{name}' is taken"):
        register_algorithm(name, algorithms.ERM, {})


def test_what_is_no_algorithm_or_no_space_is_refused(algorithms):
    with pytest.raises(UserError, match="must be a subclass"):
        register_algorithm("Mine", torch.nn.Linear, {})
    with pytest.raises(UserError, match="hparam lr of Mine"):
        register_algorithm("Mine", algorithms.ERM, {"lr": 0.1})
    assert "Mine" not in algorithms.ALGORITHMS


@pytest.mark.parametrize(
    ("name", "cause"), [("divides", "ZeroDivisionError"), ("absent", "PYTHONPATH")]
)
def test_a_plugin_that_fails_is_refused_by_name(algorithms, tmp_path, name, cause):
    (tmp_path / "divides.py").write_text("1 / 0")
    (tmp_path / "spec.toml").write_text(SPEC.replace("my_algorithm", name))
    text = refusal("launch", tmp_path / "spec.toml", "--output_dir", tmp_path / "sweep")
    assert f"The plugin '{name}' cannot be imported" in text
    assert cause in text
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_plugin_that_only_the_launching_process_finds_reaches_a_job_as_a_copy(tmp_path):
    (tmp_path / "my_algorithm.py").write_text(ALGORITHM)  # `python -m` looks in its own folder.
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "spec.toml").write_text(SPEC)
    words = ["launch", "specs/spec.toml", "--output_dir", "sweep", "--cluster", "local"]
    found = command(*words, "--dry_run", cwd=tmp_path)
    assert "refused" not in found.out
    assert "copy" not in found.err
    assert not (tmp_path / "sweep").exists()


def test_lp_ft_starts_as_the_probe_of_the_training_rows_alone(tmp_path, monkeypatch):
    fitted, fit_head = [], loaders.fit_head
    monkeypatch.setattr(
        loaders, "fit_head", lambda *all_: fitted.append(all_[1]) or fit_head(*all_)
    )
    monkeypatch.setattr(modules.load("algorithms").ERM, "update", lambda *_: {})
    script = stock.train(tmp_path, "LP-FT", test_envs=[1], steps=2)
    algorithm = script["algorithm"].eval()
    rows = [row for env in (0, 2, 3) for row in script["in_splits"][env][0]]
    with torch.no_grad():
        features = algorithm.featurizer(torch.stack([x for x, _ in rows]))
        probabilities = algorithm.classifier(features).softmax(1)
    [seen] = fitted
    np.testing.assert_allclose(seen.X, features, atol=1e-5)

    l2, _ = lp_ft.SEARCH_SPACE["probe_l2"]
    probe = LinearProbe(l2=l2).fit(features.numpy(), [int(y) for _, y in rows], seen.domain)
    np.testing.assert_allclose(probabilities, probe.predict_proba(features.numpy()), atol=0.01)


def test_lp_ft_trains_on_the_batches_that_erm_gets(tmp_path):
    erm, ours = (stock.train(tmp_path / one, one)["minibatches_device"] for one in ("ERM", "LP-FT"))
    torch.testing.assert_close(ours, erm, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "is_the_users"),
    [("LP-FT", False), ("LP-FT-avg+DARE", False), ("LP-FT-big", True), ("LP-FT2+DARE", True)],
)
def test_a_sweeps_plugins_run_only_for_a_users_algorithm(
    algorithm, is_the_users, tmp_path, monkeypatch
):
    line = fake_sweeps.record(algorithm, [0], 0, 0.5, dare_inputs={"code": "abc"})
    folder = fake_sweeps.write_job(tmp_path, [line])
    launches.record(tmp_path, launches.Launch(None, {}, {}, plugins=["mine"]), [folder.name])
    declared = []
    monkeypatch.setattr(
        recorded_plugins.plugins, "declare", lambda names, _: declared.extend(names)
    )
    recorded_plugins.RecordedPlugins().load(read_finished(folder).last, [folder])
    assert declared == ["mine"] * is_the_users


def test_a_subclass_inherits_the_hparams_of_every_algorithm_above_it(algorithms):
    mine = type("Base", (algorithms.CORAL,), {})
    child = type("Child", (mine,), {})
    register_algorithm("Grandchild", type("Grandchild", (child,), {}), {"weight": (2, None)})
    register_algorithm("Mine", mine, {"lr": (3e-4, lambda r: r.uniform()), "weight": (0, None)})
    register_algorithm("Child", child, {"weight": (1, None), "depth": (5, None)})
    register_algorithm("ERM-slow", algorithms.ERM, {"lr": (1e-9, None)})
    for base in ("ERM", "LP-FT", "DARE"):
        register_algorithm(f"My{base}", type("Other", (getattr(algorithms, base),), {}), {})
    drawn = partial(modules.load("hparams_registry").random_hparams, dataset="PACS", seed=1)
    assert drawn("Grandchild") == {**drawn("Mine"), "weight": 2, "depth": 5}
    assert drawn("Mine")["mmd_gamma"] == drawn("CORAL")["mmd_gamma"]
    for base in ("ERM", "LP-FT", "DARE"):
        assert drawn(f"My{base}") == drawn(base)
    assert "depth" in own_algorithms.hparams_read("Grandchild")


def test_a_version_takes_the_place_of_the_code(algorithms):
    def digest(rate, version):
        register_algorithm("Mine", algorithms.ERM, {"lr": (rate, None)}, version=version)
        return own_algorithms.added("Mine").digests.current[:6]

    assert digest(0.1, "attempt-1") == digest(0.2, "attempt-1") != digest(0.2, "attempt-2")
    assert digest(0.1, None) != digest(0.2, None)


def test_numpys_values_are_ordinary_hparams_at_any_depth(algorithms):
    def draw(random):
        sizes = random.choice(4, 2)
        return {"list": list(sizes), "tuple": (np.float32(0.5), [np.True_]), "array": sizes}

    register_algorithm("Mine", algorithms.ERM, {"stages": (np.arange(2), draw)})
    registry = modules.load("hparams_registry")
    assert json.dumps(registry.default_hparams("Mine", "PACS")["stages"]) == "[0, 1]"
    stages = json.loads(json.dumps(registry.random_hparams("Mine", "PACS", 1)["stages"]))
    assert (stages["list"], stages["tuple"]) == (stages["array"], [0.5, [True]])
    with pytest.raises(UserError, match="each job records them"):
        register_algorithm("Other", algorithms.ERM, {"stages": ({1, 2}, None)})


@pytest.mark.parametrize("given", [{}, {"freeze_bn": False}])
def test_lp_ft_keeps_the_statistics_that_its_probe_was_fitted_on(tmp_path, given):
    featurizer = stock.train(tmp_path, "LP-FT", hparams=given)["algorithm"].featurizer
    counts = [int(n) for name, n in featurizer.named_buffers() if "batches_tracked" in name]
    assert counts == ([3, 3] if given else [0, 0])
    assert modules.load("hparams_registry").random_hparams("LP-FT", "PACS", 1)["freeze_bn"]


def test_plain_batches_are_refused_with_the_way_to_run_a_forks_tests(algorithms):
    hparams = modules.load("hparams_registry").default_hparams("DARE", "DebugDigits")
    head = algorithms.DARE((1, 28, 28), 2, 1, hparams)
    with pytest.raises(UserError, match="DARE_DOMAINBED_AUTOLOAD=0"):
        head.update([(torch.zeros(5, 1, 28, 28), torch.zeros(5).long())])
