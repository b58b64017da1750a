import os
import re
import shutil

import pytest

from dare_domainbed.host import declarations, modules
from dare_domainbed.store.job import Job
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from dare_domainbed.sweep.spec_file import read_spec_file
from support import data
from support.commands import REPOSITORY, cli, refusal

pytestmark = pytest.mark.domainbed
BASE = 'datasets = ["PACS"]\nalgorithms = ["DARE", "CORAL"]\noutput_dir = "out put"\n'


def write(folder, text):
    (folder / "spec.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "spec.toml"


def counts(spec, *flags):
    lines = cli("launch", spec, "--dry_run", *flags).out.splitlines()[:3]
    return [int(re.search(r"[\d,]+", line)[0].replace(",", "")) for line in lines]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quickstart", [10, 320, 10]),
        ("pacs", [243, 480, 243]),
        ("pacs_pretrained", [0, 2160, 1]),
        ("pacs_small", [18, 2560, 18]),
        ("pacs_resnet50", [4, 880, 4]),
        ("ablations", [0, 2160, 1]),
        ("paper", [66, 5400, 66]),
        ("domainbed_full", [5280, 10560, 1320]),
    ],
)
def test_shipped_specs_plan_with_no_data_and_no_cluster(tmp_path, name, expected):
    spec = shutil.copy(REPOSITORY / "sweeps" / f"{name}.toml", tmp_path)
    os.environ["PATH"] = ""
    assert counts(spec, "--output_dir", tmp_path / "out") == expected
    assert not (tmp_path / "out").exists()


def test_a_dry_run_shows_slurms_script_only_for_slurm(tmp_path):
    spec = write(tmp_path, BASE)
    assert "#SBATCH" in cli("launch", spec, "--dry_run").out
    assert not re.search("SBATCH|Slurm", cli("launch", spec, "--dry_run", "--cluster", "local").out)


def test_the_shipped_specs_for_slurm_resume():
    every = map(read_spec_file, (REPOSITORY / "sweeps").glob("*.toml"))
    assert {file.resume for file in every if file.cluster == "slurm"} == {True}


def test_two_env_runs_come_only_with_leave_one_out(tmp_path):
    assert counts(write(tmp_path, BASE)) == [2 * 240, 240, 2 * 240]
    assert counts(write(tmp_path, BASE + 'selection = "leave_one_out"')) == [2 * 600, 600, 2 * 600]


def test_test_envs_draws_and_networks_multiply_as_they_should(tmp_path):
    text = BASE + 'test_envs = ["S", 0]\nbackbone = ["resnet18", "resnet50"]\nbackbones = "CORAL"\n'
    cells = 3 * 2 * 2
    assert counts(write(tmp_path, text + "[draws]\nCORAL = 2\nDARE = 5")) == [
        2 * cells,
        5 * cells,
        2 * cells,
    ]


def test_training_jobs_are_the_stock_sweeps(tmp_path):
    text = BASE + 'n_hparams = 2\nsteps = 9\nselection = ["leave_one_out"]\n[hparams]\nlr = 0.1'
    theirs = modules.load("scripts.sweep").make_args_list(
        *(3, ["PACS"], ["ERM", "CORAL"], 0, 2, 9, "anywhere"),
        *("domain_generalization", 0.2, False, '{"lr":1e-1}'),
    )
    ours = plan(read_spec(write(tmp_path, text))).runs
    assert sorted(run.name for run in ours) == sorted(Job.of_args(args).name for args in theirs)


def test_one_algorithms_own_hparam_renames_no_job_of_another(tmp_path):
    before, after = (
        {run.name: run.label for run in plan(read_spec(write(tmp_path, text))).runs}
        for text in (BASE, BASE + "[hparams]\nmmd_gamma = 2.0")
    )
    assert {before[name].split()[1] for name in before.keys() & after.keys()} == {"algorithm=ERM"}


def test_launch_notices_missing_checkpoints(tmp_path):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS)
    spec = write(tmp_path, BASE + 'data_dir = "."\nn_trials = 1\nn_hparams = 1\ncluster = "local"')
    sweep, runs = tmp_path / "out put", plan(read_spec(spec)).runs
    markers = [sweep / m for run in runs for stage in run.stages for m in stage.markers]
    for marker in markers:
        marker.parent.mkdir(parents=True)
        marker.touch()
        marker.with_name("results.jsonl").write_text('{"step": 5000}')
    assert "warning" not in cli("launch", spec).err
    markers[1].unlink()
    assert "has no model.pkl" in refusal("launch", spec)


def test_more_draws_lengthen_no_task(tmp_path):
    def longest(draws):
        runs = plan(read_spec(write(tmp_path, BASE + f"n_trials = 1\nn_hparams = {draws}"))).runs
        return max(len(stage.argv[-1]) for run in runs for stage in run.stages)

    assert longest(900) == longest(100)


def test_what_is_read_from_the_source_is_what_an_import_gives():
    datasets = modules.load("datasets")
    declared = {
        name: list(one.environments) for name, one in declarations.builtin_datasets().items()
    }
    assert declared == {name: getattr(datasets, name).ENVIRONMENTS for name in declared}
    assert all(declarations.default_steps(n) == getattr(datasets, n).N_STEPS for n in declared)
    assert {"PACS", "WILDSFMoW", "SpawriousM2M_hard"} < declared.keys()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").rstrip().encode(),
    ],
)
def test_ordinary_ways_of_saving_and_paths(tmp_path, save, monkeypatch):
    os.environ["HOME"] = "/home/some one"
    write(tmp_path, save(BASE + 'data_dir = "~/my data"  # Zoë\n'))
    monkeypatch.chdir(tmp_path.parent)
    spec = read_spec(tmp_path.relative_to(tmp_path.parent) / "spec.toml")
    assert (str(spec.data_dir), spec.output_dir) == ("/home/some one/my data", tmp_path / "out put")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (BASE + "n_trails = 2", "Did you mean 'n_trials'"),
        (BASE.replace("PACS", "pacs"), "Did you mean 'PACS'"),
        (BASE.replace("CORAL", "Corral"), "Did you mean 'CORAL'"),
        (BASE + 'selection = ["leave-one-out"]', "Did you mean 'leave_one_out'"),
        (BASE + 'cluster = "slrum"', "Did you mean 'slurm'"),
        (BASE + 'backbone = "resnet5O"', "neither a timm model"),
        (BASE + "n_trials = 0", "n_trials"),
        (BASE + 'steps = "many"', "steps"),
        (BASE + "n_trials = 10000", "the limit is 200,000"),
        (BASE + "backbone_draws = 21", "cannot be above n_hparams"),
        (BASE + "fine_tune = false", "trains no network"),
        (BASE + 'evaluate = "need"', "Did you mean 'needed'"),
        (BASE + 'resume = "true"', "resume"),
        (BASE + "[slurm]\nresume = true", "Move it above the tables"),
        (BASE + "format = 2", "newer"),
        (BASE + 'label_column = "outcome"', "is for features files"),
        (BASE + "test_envs = [4]", "Unknown test env of PACS: '4'"),
        (BASE + 'backbones = ["Coral"]', "Did you mean 'CORAL'"),
        (BASE + 'backbone_step = "best"', "Valid: last, selected"),
        (BASE + "average_weights = true\nsteps = 200", "Lower checkpoint_freq"),
        (BASE + 'backbone = "hf:facebook/dinov2-small"', "cannot be fine-tuned"),
        (BASE + "[draws]\nIRM = 2", "Valid: CORAL, DARE, ERM"),
        (BASE.replace('"DARE", ', "") + "average_weights = true", "is for heads"),
        (
            'features = ["a/f.npz", "b/f.npz"]\noutput_dir = "out"\nalgorithms = ["DARE"]',
            "both be the dataset f",
        ),
        (BASE + "[hparams]\nweight_decy = 0.1", "Did you mean 'weight_decay'"),
        (BASE + '[hparams]\nlr = "1e-3"', "lr cannot be '1e-3'"),
        (BASE + '[hparams]\nfreeze_bn = "false"', "freeze_bn cannot be"),
        (BASE + "[hparams]\nbatch_size = 32.0", "batch_size must be a whole number"),
        (BASE + "[hparams]\nlr = -1", "lr must be"),
        (BASE + "[hparams]\nresnet18 = true", "would train a ResNet-50"),
        (BASE + "[hparams]\ndinov2 = true", "both vit and dinov2"),
        (BASE + "[hparams]\nirm_lambda = 1000", "belongs to IRM"),
        (BASE + 'backbone = "resnet18"\n[hparams]\nvit = true', "name different networks"),
        (
            BASE.replace(', "CORAL"', "")
            + 'fine_tune = false\nbackbone = "resnet18"\nhparams.lr = 1',
            "remove lr from [hparams]",
        ),
        (BASE + "[hparams]\ndare_shrinkage = 7", "dare_shrinkage must be"),
        (BASE + "[hparams]\nnonlinear_classifier = true", "linear head"),
        (BASE + "[slurm]\nn_trials = 1", "Move it above the tables"),
        (BASE + "[local]\nworker = 1", "Did you mean 'workers'"),
        (BASE + "[heads.Mine]\ndare_penalty = 0", "must name its head"),
        (BASE + '[heads.Mine]\nhead = "DARE"\npenalty = 0', "Did you mean 'dare_penalty'"),
        (BASE + '[heads.DARE]\nhead = "DARE-JIT"', "would pass for"),
        (BASE + '[folders]\nPACS = "x"', "already has a dataset named PACS"),
        (BASE + 'data_dir = "$NO_SUCH_VARIABLE/data"', "unknown name"),
        (BASE + "backbone = \u201cresnet18\u201d", "plain quotes"),
        ((BASE + "# é").encode("latin-1"), "line 4, is not UTF-8"),
        (BASE + "#" * (1 << 20), "larger than the limit"),
        ("", "missing required field `datasets`"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, text, said):
    assert said in refusal("launch", write(tmp_path, text))
    assert os.listdir(tmp_path) == ["spec.toml"]


@pytest.mark.parametrize(
    ("key", "reader"), [("linear_steps", "ERMPlusPlus"), ("mmd_gamma", "CORAL"), ("lr_g", "DANN")]
)
def test_an_hparam_needs_an_algorithm_that_reads_it(tmp_path, key, reader):
    text = 'datasets = "DebugDigits"\nalgorithms = {}\noutput_dir = "out"\n[hparams]\n{} = 2\n'
    assert reader in refusal("launch", write(tmp_path, text.format(["ERM"], key)), "--dry_run")
    cli("launch", write(tmp_path, text.format(["ERM", reader], key)), "--dry_run")


@pytest.mark.parametrize(
    "line", ['ALGORITHMS.append("Mine")', 'ALGORITHMS += ["Mine"]', 'ALGORITHMS.extend(["Mine"])']
)
def test_an_algorithm_that_a_fork_appends_is_known(monkeypatch, line):
    source = f'ALGORITHMS = ["ERM"]\nclass ERM: pass\nclass Base: pass\nclass Mine: pass\n{line}'
    monkeypatch.setattr(declarations, "_source", lambda name: source.encode())
    assert declarations.builtin_algorithms() == ["ERM", "Mine"]
