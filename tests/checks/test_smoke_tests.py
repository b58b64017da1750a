"""Sweeps that would fail in every job are refused, and no sound one is."""

import itertools
import os
import sys
import types

import pytest
import timm
import torch

from dare_domainbed.allocation import NEEDS_GPU
from dare_domainbed.checks import machine, smoke_tests
from dare_domainbed.checks.context import Preflight
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations, modules
from dare_domainbed.host.training.resume.saving import RESTARTING
from support import data, stock
from support.algorithms import stock_algorithms
from support.commands import cli, refusal

pytestmark = pytest.mark.domainbed
ON_SLURM = SlurmOptions()


@pytest.fixture(autouse=True)
def _no_fresh_process(monkeypatch):
    monkeypatch.setattr(machine, "registration", lambda *_, **__: [])


def tried(algorithm, slurm=ON_SLURM, **more):
    context = Preflight(["DebugDigits"], algorithms=[algorithm], slurm=slurm, **more)
    [finding] = smoke_tests.first_steps(context)
    return finding


def spec(folder, text, datasets='"DebugDigits"'):
    common = f'datasets = {datasets}\noutput_dir = "out"\ndata_dir = "."\ncluster = "local"\n'
    (folder / "spec.toml").write_text(f"{common}n_trials = 1\nn_hparams = 1\n{text}")
    return folder / "spec.toml"


@pytest.fixture
def own(monkeypatch):
    """Register an ERM that calls a function of the test's before each step."""
    algorithms, known = modules.load("algorithms"), declarations.builtin_algorithms()

    def register(before_step):
        def update(self, minibatches, unlabeled=None):
            before_step(self, minibatches, unlabeled)
            return algorithms.ERM.update(self, minibatches)

        kind = type("Mine", (algorithms.ERM,), {"update": update})
        monkeypatch.setattr(algorithms, "Mine", kind, raising=False)
        monkeypatch.setattr(declarations, "builtin_algorithms", lambda: [*known, "Mine"])

    return register


@pytest.mark.slow
def test_no_algorithm_of_the_registry_is_refused_by_mistake():
    names = [name for name in stock_algorithms() if name != "Fishr"]
    found = (tried(name, options=["resume"], overrides={"mlp_width": 16}) for name in names)
    assert [one.text for one in found if not one.text.endswith("and can resume.")] == []


def test_fishr_with_no_backpack_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(modules.load("algorithms"), "backpack", None)
    said = refusal("launch", spec(tmp_path, 'algorithms = ["ERM", "Fishr"]'))
    assert "Fishr on DebugDigits would fail in every job" in said
    assert "backpack" in said
    assert not Ledger(tmp_path / "out").submissions()


@pytest.mark.parametrize("keys", ['algorithms = "ERM"', 'algorithms = "DARE"\nfine_tune = false'])
def test_a_backbone_with_no_weights_or_for_another_size(tmp_path, keys):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS)
    bare = next(name for name in timm.list_models() if not timm.list_pretrained(f"{name}.*"))
    said = refusal("launch", spec(tmp_path, f'{keys}\nbackbone = "{bare}"', '"PACS"'))
    assert "no pretrained weights" in said
    patches = 'backbone = "test_vit.r160_in1k"\nhparams.timm_input_size = 8'
    said = refusal("launch", spec(tmp_path, f"{keys}\n{patches}", '"PACS"'))
    assert "would fail in every job: test_vit.r160_in1k cannot take images of 8 pixels" in said


def test_a_dataset_that_cannot_be_built(tmp_path):
    """WILDS reads FMoW's dates, only some of which have a fraction of a second, as pandas 1 did."""
    (folder := tmp_path / "fmow_v1.1").mkdir()
    (folder / "RELEASE_v1.1.txt").touch()
    (folder / "country_code_mapping.csv").write_text("alpha-3,region\nFRA,Europe\n")
    (folder / "rgb_metadata.csv").write_text(
        "split,timestamp,country_code,category\n"
        "train,2010-01-01T10:00:00Z,FRA,zoo\ntrain,2011-01-01T10:00:00.5Z,FRA,zoo\n"
    )
    said = refusal("launch", spec(tmp_path, 'algorithms = "ERM"', '"WILDSFMoW"'))
    assert "WILDSFMoW cannot be built" in said
    assert "pandas 1" in said


def test_an_algorithm_gets_more_rows_or_unlabelled_ones_if_it_needs_them(own):
    own(lambda self, batches, _: batches[0][1].topk(5))
    assert tried("Mine").level == "ok"
    own(lambda self, batches, _: batches[0][1].topk(20))
    assert tried("Mine", options=["resume"]).text.endswith("and can resume.")
    assert tried("Mine", overrides={"batch_size": 16}).level == "error"
    own(lambda self, _, unlabelled: unlabelled[0])
    assert (tried("Mine").level, tried("Mine", unlabelled=True).level) == ("error", "ok")


def test_an_algorithm_that_assumes_a_gpu_is_refused_only_where_jobs_have_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert (tried("TRM", slurm=None).level, tried("TRM").level) == ("error", "ok")


ON_A_GPU = {
    "keyword": lambda: torch.ones(2, device="cuda"),
    "numbered": lambda: torch.tensor([1.0, 1.0], device="cuda:1"),
    "to": lambda: torch.ones(2).to("cuda", non_blocking=True),
    "to a number": lambda: torch.ones(2).to(0),
    "device": lambda: torch.ones(2).to(torch.device("cuda", 0), torch.float32),
    "module made": lambda: torch.nn.LayerNorm(2, device=torch.device("cuda")).weight,
    "module to": lambda: torch.nn.LayerNorm(2).to("cuda").weight,
    "module to a number": lambda: torch.nn.LayerNorm(2).to(0).weight,
    "module cuda": lambda: torch.nn.LayerNorm(2).cuda().weight,
}


@pytest.mark.parametrize("how", ON_A_GPU)
def test_an_algorithm_that_names_a_gpu_as_it_is_built_is_tried_on_the_cpu(own, monkeypatch, how):
    own(lambda self, *_: torch.testing.assert_close(self.ones + ON_A_GPU[how](), torch.ones(2) * 2))
    algorithms = modules.load("algorithms")

    def build(self, *arguments):
        algorithms.ERM.__init__(self, *arguments)
        self.register_buffer("ones", ON_A_GPU[how]().detach())

    monkeypatch.setattr(algorithms.Mine, "__init__", build)
    assert tried("Mine", options=["resume"]).text.endswith("takes a step, and can resume.")
    assert list(smoke_tests.backbones(Preflight(["DebugDigits"], backbones=["Mine"]))) == []


def _keep_an_iterator(self, *_):
    self.clock = itertools.count()


def _count_in_another_package(self, *_):
    elsewhere = sys.modules["elsewhere"]
    elsewhere.count += 1
    self.optimizer.param_groups[0]["lr"] = 1e-4 * elsewhere.count


@pytest.mark.parametrize(
    ("before_step", "said"),
    [(_keep_an_iterator, "algorithm.clock is a count"), (_count_in_another_package, "hidden")],
)
def test_an_algorithm_that_cannot_resume_is_named_at_the_launch(
    tmp_path, own, monkeypatch, before_step, said
):
    monkeypatch.setitem(sys.modules, "elsewhere", types.SimpleNamespace(count=0))
    monkeypatch.setattr("dare_domainbed.cluster.local.run_pool", lambda *_: None)
    own(before_step)
    path = spec(tmp_path, 'algorithms = ["ERM", "Mine"]\nresume = true')
    [line] = [one for one in cli("launch", path, status=1).err.split("\n") if "resume" in one]
    assert "Mine cannot resume" in line
    assert said in line
    [submission] = Ledger(tmp_path / "out").submissions()
    assert submission.context.environment[RESTARTING] == "Mine"


@pytest.fixture
def old_driver(monkeypatch):
    """As torch behaves there: it counts the card, and fails once it is used."""

    def fail(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)


def test_doctor_survives_an_old_driver(old_driver):
    assert "cannot use this machine's GPU (The NVIDIA driver" in cli("doctor").out


def test_a_job_that_asked_for_a_gpu_does_not_train_without_one(tmp_path, old_driver):
    os.environ[NEEDS_GPU] = "1"
    with pytest.raises(UserError, match=r"asked for a GPU.*driver on your system is too old"):
        stock.train(tmp_path)
    assert not (tmp_path / "results.jsonl").exists()


@pytest.fixture
def on_a_resnet(own, tmp_path, tiny_backbone, monkeypatch):
    """Give the context of an ERM that can only be built on a ResNet."""
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS)
    algorithms = modules.load("algorithms")

    def build(self, *sizes):
        algorithms.ERM.__init__(self, *sizes)
        assert any(name.endswith("layer1") for name, _ in self.featurizer.named_modules())

    def context(before_step=lambda *_: None, **more):
        own(before_step)
        monkeypatch.setattr(algorithms.Mine, "__init__", build)
        overrides = {**tiny_backbone, "batch_size": 24}
        return Preflight(["PACS"], tmp_path, algorithms=["Mine"], overrides=overrides, **more)

    return context


def test_whether_heads_can_stand_on_it_is_tried_on_the_specs_network(on_a_resnet, monkeypatch):
    context = on_a_resnet(backbones=["Mine"])
    assert list(smoke_tests.backbones(context)) == []
    mine = modules.load("algorithms").Mine
    monkeypatch.setattr(mine, "predict", lambda self, x: self.network(x).tanh())
    [refused] = smoke_tests.backbones(context)
    assert (refused.level, "Heads cannot be fitted on Mine" in refused.text) == ("error", True)


def test_a_whole_batch_and_resuming_are_tried_on_the_network_that_it_needs(
    on_a_resnet, monkeypatch
):
    [found] = smoke_tests.first_steps(on_a_resnet(lambda self, batches, _: batches[0][1].topk(20)))
    assert found.level == "ok"
    monkeypatch.setitem(sys.modules, "elsewhere", types.SimpleNamespace(count=0))
    [found] = smoke_tests.first_steps(on_a_resnet(_count_in_another_package, options=["resume"]))
    assert "some state is hidden" in found.text
