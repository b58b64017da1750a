"""Variants, and settings that differ by dataset."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.training import train_script
from dare_domainbed.isolation import isolated
from dare_domainbed.store.job import Job
from dare_domainbed.store.results import jobs_in
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from support import fake_sweeps, stock
from support.commands import cli, refusal, table
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
BASE = """
datasets = ["PACS", "VLCS"]
algorithms = ["CORAL", "DARE"]
n_trials = 2
n_hparams = 3
output_dir = "runs"
"""
WEAK = '[variants.Weak]\nalgorithm = "CORAL"\nmmd_gamma = 0.01\n'


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text):
    Path("spec.toml").write_text(text)
    return Path("spec.toml")


def planned(text):
    return plan(read_spec(write(text)))


def jobs_of(found, row):
    """Read the row's jobs back from their commands."""
    jobs = []
    for stage in found.backbones[row]:
        args = {}
        for word in stage.argv[stage.argv.index("--dataset") :]:
            if word.startswith("--"):
                values = args[word[2:]] = []
            else:
                values.append(int(word) if word.isdecimal() else word)
        flags = {key: values[0] for key, values in args.items()}
        jobs.append(Job.of_args({**flags, "test_envs": args["test_envs"]}))
    return jobs


def markers(found, dataset=""):
    runs = [run for run in found.runs if dataset in run.label]
    return {marker for run in runs for stage in run.stages for marker in stage.markers}


def test_a_variants_jobs_are_its_parents_but_for_what_it_fixes():
    text = BASE + 'selection = "leave_one_out"\n[hparams]\nmmd_gamma = 2.0\n[draws]\nCORAL = 2\n'
    found = planned(text + WEAK)
    fixed = {"mmd_gamma": 0.01, "variant_of": "CORAL"}
    expected = [replace(job, algorithm="Weak", overrides=fixed) for job in jobs_of(found, "CORAL")]
    assert jobs_of(found, "Weak") == expected
    assert len(expected) == 2 * 2 * 2 * (4 + 6)
    assert markers(planned(text)) < markers(found)
    assert len(planned(text + "Weak = 1\n" + WEAK).backbones["Weak"]) == len(expected) // 2


def test_a_variant_draws_and_trains_as_its_parent_does():
    write(
        'datasets = "DebugDigits"\nalgorithms = "CORAL"\nn_trials = 1\nn_hparams = 2\nsteps = 1\n'
        'test_envs = 1\noutput_dir = "runs"\nevaluate = "needed"\n[hparams]\nloader_workers = 0\n'
        '[variants.Same]\nalgorithm = "CORAL"\nmmd_gamma = 1.0'
    )
    launch_in_this_process("spec.toml")
    last = {(job.job.algorithm, job.job.hparams_seed): job.last for job in jobs_in(Path("runs"))}
    assert last["Same", 0].accuracies == last["CORAL", 0].accuracies  # 1.0 is the default.
    assert last["CORAL", 1].hparams["mmd_gamma"] != 1
    fixed = {"mmd_gamma": 1.0, "variant_of": "CORAL"}
    assert last["Same", 1].hparams == {**last["CORAL", 1].hparams, **fixed}
    assert {row for _, _, row in stock.collect("runs")} == {"CORAL", "Same"}
    assert not last["CORAL", 0].inputs.code  # Upstream's records stay DomainBed's own.


def test_a_table_of_heads_keeps_its_folders_as_a_variant():
    old = planned(BASE + '[heads.Free]\nhead = "DARE"\ndare_penalty = 0')
    new = planned(BASE + '[variants.Free]\nalgorithm = "DARE"\ndare_penalty = 0')
    assert markers(old) == markers(new) > markers(planned(BASE))


def test_a_datasets_table_gives_the_jobs_of_a_spec_of_its_own_and_renames_no_others():
    keys = 'steps = 9\nbackbone = "resnet18"\ntest_envs = 0\n'
    hparams = "lr = 0.1\ndare_penalty = 1\n"
    both = planned(f"{BASE}[per_dataset.VLCS]\n{keys}{hparams}")
    alone = planned(BASE.replace('"PACS", ', "") + f"{keys}[hparams]\n{hparams}")
    assert markers(both, "VLCS") == markers(alone)
    assert markers(both, "PACS") == markers(planned(BASE), "PACS")
    assert markers(both, "VLCS").isdisjoint(markers(planned(BASE)))


def test_a_row_whose_settings_differ_by_dataset_has_one_average():
    sweep = Path("runs")
    for dataset, accuracy, hparams in [("PACS", 0.5, None), ("VLCS", 0.7, '{"lr": 0.1}')]:
        for env in range(4):
            line = fake_sweeps.record("ERM", [env], 0, accuracy)
            line["args"].update(dataset=dataset, hparams=hparams)
            fake_sweeps.write_job(sweep, [line])
    rows = table("collect", "--input_dir", sweep, "--selection", "train_domain")
    [average] = [row for row in rows if row["dataset"] == row["test_env"] == "Avg"]
    assert (average["algorithm"], float(average["mean"])) == ("ERM", pytest.approx(60))


def test_a_fork_that_tests_for_the_parents_name_is_refused(monkeypatch):
    source = train_script._source() + b'\nif args.algorithm in ("CORAL", "IRM"): pass'
    monkeypatch.setattr(train_script, "_source", lambda: source)
    text = 'datasets = "DebugDigits"\noutput_dir = "runs"\ncluster = "local"\n' + WEAK
    assert "picks out CORAL by its name" in refusal("launch", write(text), "--dry_run")


def test_a_dry_run_names_what_this_machine_lacks():
    printed = cli("launch", write(BASE), "--dry_run", "--cluster", "local").out
    assert "On this machine the launch would be refused. PACS needs a data_dir" in printed


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[variants.Weak]\nmmd_gamma = 1", "must name what it varies"),
        (WEAK.replace("CORAL", "Coral"), "Did you mean 'CORAL'"),
        (WEAK.replace("mmd_gamma", "mmd_gama"), "Did you mean 'mmd_gamma'"),
        (WEAK.replace("mmd_gamma", "irm_lambda"), "belongs to IRM"),
        (WEAK.replace("0.01", '"low"'), "cannot be 'low'"),
        (WEAK.replace("Weak", "IRM"), "would pass for the algorithm IRM"),
        (WEAK.replace("Weak", '"A+B"'), "would pass for a row of heads"),
        (WEAK + "steps = 5", "takes only hparams"),
        (WEAK + '[variants.Weaker]\nalgorithm = "Weak"\nlr = 1', "names the variant Weak"),
        ('[variants.Same]\nalgorithm = "CORAL"', "would only repeat CORAL"),
        ('backbones = "Weak"\n' + WEAK + "nonlinear_classifier = true", "linear head"),
        ('backbones = "Weak"\nbackbone_draws = 1\n' + WEAK, "Give CORAL a number in [draws]"),
        ("[per_dataset.pacs]\nsteps = 5", "Did you mean 'PACS'"),
        ("[per_dataset.PACS]\nsteps = 0", "[per_dataset.PACS]"),
        ("[per_dataset.PACS]\nn_trials = 1", "cannot differ by dataset"),
        ("[per_dataset.PACS]\nweight_decy = 1", "Did you mean 'weight_decay'"),
    ],
)
def test_a_mistake_in_a_table_is_named(text, said):
    assert said in refusal("launch", write(BASE + text))
    assert not Path("runs").exists()


def test_an_hparam_may_have_the_name_of_a_newer_key(monkeypatch):
    monkeypatch.setattr(our_hparams, "host_keys", set(our_hparams.host_keys))
    Path("mine.py").write_text(
        "from domainbed.algorithms import ERM\nfrom dare_domainbed import register_algorithm\n"
        'register_algorithm("Mine", ERM, {"loader": ("a", None), "variants": (1, None)})'
    )
    text = 'plugins = "mine"' + BASE.replace('"CORAL", "DARE"', '"Mine"')
    with isolated():
        found = planned(text + '[hparams]\nloader = "b"\nvariants = 2')
    assert jobs_of(found, "Mine")[0].overrides == {"loader": "b", "variants": 2}


def test_a_job_that_fell_back_to_the_stock_loader_is_in_the_stock_row():
    for trial, env in product(range(2), range(2)):
        line = fake_sweeps.record("ERM", [env], 0, 0.5, trial=trial)
        if trial:
            line["args"].update(hparams='{"loader": "fast"}', loader="stock")
            line["hparams"]["loader"] = "fast"
        fake_sweeps.write_job(Path("runs"), [line])
    assert {row["algorithm"] for row in table("collect", "--input_dir", "runs")} == {"ERM"}
