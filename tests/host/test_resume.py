"""Jobs that are stopped and resumed, judged by DomainBed's own script when it runs unbroken."""

import enum
import importlib
import io
import itertools
import json
import os
import random
import re
import zipfile
from collections import deque
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from dare_domainbed.cluster.saves import saved_steps
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import modules
from dare_domainbed.host.patches.algorithms import add_heads
from dare_domainbed.host.training import train_script, wrapper
from dare_domainbed.host.training.resume import files
from dare_domainbed.host.training.resume.graph import Inventory
from dare_domainbed.host.training.resume.saving import Saving
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.patching import swapped
from support import data, stock
from support.algorithms import EARLY, few_digits, runnable, stock_algorithms
from support.commands import leaderboard, records

pytestmark = [pytest.mark.domainbed, pytest.mark.usefixtures("few_digits")]
__all__ = ["few_digits"]
FLAGS = {"dataset": "DebugDigits", "steps": 6, "checkpoint_freq": 2, "hparams": EARLY}


class Stopped(BaseException):
    pass


@contextmanager
def stopped_before_saving(step):
    """The step's record is written by then, so the job has to take it back."""
    real = Saving.save

    def save(self, at):
        if at == step:
            raise Stopped
        real(self, at)

    with swapped(Saving, "save", save), pytest.raises(Stopped):
        yield


def ours(folder, algorithm="ERM", options="resume", stop=None, **flags):
    """Give what the job printed."""
    words = ["--output_dir", str(folder / "job"), "--algorithm", algorithm]
    for name, value in {**FLAGS, **flags}.items():
        words += [f"--{name}", json.dumps(value) if name == "hparams" else str(value)]
    modules.load("datasets")
    stopping = nullcontext() if stop is None else stopped_before_saving(stop)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()), stopping:
        wrapper.train(options.split(","), words)
    return out.getvalue()


def theirs(folder, algorithm="ERM", **flags):
    script = stock.train(folder / "job", algorithm, **{**FLAGS, **flags})
    script["save_checkpoint"].__globals__.clear()  # This stops its loaders' workers at once.


def assert_same(one, other, file="model.pkl"):
    assert records(one) == records(other)
    a, b = (load_checkpoint(folder / "job" / file)["model_dict"] for folder in (one, other))
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert not (one / "job" / "saves").exists()


def assert_resumes(tmp_path, algorithm, **flags):
    theirs(tmp_path / "unbroken", algorithm, **flags)
    ours(tmp_path / "broken", algorithm, stop=4, **flags)
    assert "Going on from the save at step 2." in ours(tmp_path / "broken", algorithm, **flags)
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.filterwarnings("error:This job")
@pytest.mark.parametrize("name", stock_algorithms())
def test_each_algorithm_ends_exactly_as_if_unbroken(tmp_path, name, monkeypatch):
    with runnable(name, monkeypatch):
        assert_resumes(tmp_path, name)


@pytest.mark.slow
def test_augmented_images_dropout_and_a_network_that_is_rebuilt_each_step(tmp_path, tiny_backbone):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=3)
    hparams = {**tiny_backbone, "resnet_dropout": 0.5, "batch_size": 2, "class_balanced": True}
    assert_resumes(tmp_path, "Fish", dataset="PACS", data_dir=tmp_path, hparams=hparams)


@pytest.mark.slow
def test_workers_give_the_same_rows_in_the_same_order(tmp_path):
    assert_resumes(tmp_path, "ERM", hparams={**EARLY, "loader_workers": 1})


CALLS = STEPS = 0
my_schedule = None
Phase = enum.Enum("Phase", "EARLY LATE")


def _counted_by_a_helper(calls=[]):  # noqa: B006
    global STEPS
    STEPS, Tally.made = STEPS + 1, Tally.made + 1
    calls.append(1)
    return STEPS + Tally.made + len(calls)


@pytest.fixture
def own(monkeypatch):
    algorithms = modules.load("algorithms")

    def register(cls):
        monkeypatch.setattr(algorithms, "Mine", cls, raising=False)

    return algorithms.ERM, register


class Tally:
    __slots__ = ("total",)
    made = 0


def test_a_users_own_algorithm_with_state_in_odd_places(tmp_path, own):
    erm, register = own

    class Mine(erm):
        derived_state = ("log",)

        def __init__(self, *args):
            global CALLS, STEPS
            super().__init__(*args)
            CALLS = STEPS = Tally.made = Mine.seen = count = 0
            _counted_by_a_helper.__defaults__[0].clear()
            self.log, self.phase = io.StringIO(), Phase.EARLY

            def counted():
                nonlocal count
                count += 1
                return count

            self.counted, self.recent = counted, deque(maxlen=2)
            self.noise = np.random.default_rng(1), random.Random(2), torch.Generator()
            self.view = self.classifier.state_dict()["bias"]
            self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.9**n)

        def update(self, minibatches, unlabeled=None):
            global CALLS
            CALLS, Mine.seen = CALLS + 1, Mine.seen + 2
            if CALLS == 2:
                self.optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
                self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
                self.tally, self.history, self.phase = Tally(), np.zeros(1), Phase.LATE
                self.tally.total = 0.0
            drawn = self.noise[0].random() + self.noise[1].random()
            self.recent.append(drawn + torch.rand((), generator=self.noise[2]).item())
            scale = CALLS + Mine.seen + self.counted() + _counted_by_a_helper() + sum(self.recent)
            if self.phase is Phase.LATE:
                self.tally.total += scale
                self.history = np.append(self.history, self.tally.total)
                self.view += 1e-4 * self.history.sum()
            x, y = minibatches[0]
            (0.1 * scale * torch.nn.functional.cross_entropy(self.network(x), y)).backward()
            if CALLS % 2 == 0:  # So a gradient is waiting at each save.
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.schedule.step()
            return {"scale": scale}

    register(Mine)
    assert_resumes(tmp_path, "Mine")


def test_state_in_a_module_beside_the_algorithm(tmp_path, own, monkeypatch):
    erm, register = own
    helper = "STEP = 0\ndef warmth():\n    global STEP\n    STEP += 1\n    return STEP\n"
    (tmp_path / "my_schedule.py").write_text(helper)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "my_schedule", importlib.import_module("my_schedule"))

    class Mine(erm):
        def __init__(self, *args):
            super().__init__(*args)
            my_schedule.STEP = 0

        def update(self, *args):
            return {**super().update(*args), "warmth": my_schedule.warmth()}

    register(Mine)
    assert_resumes(tmp_path, "Mine")


@pytest.mark.parametrize("when", ["built", "trained"])
def test_state_that_is_out_of_reach_is_named_and_the_job_restarts(tmp_path, own, when):
    erm, register = own

    class Mine(erm):
        def __init__(self, *args):
            super().__init__(*args)
            self.clock = itertools.count() if when == "built" else None

        def update(self, *args):
            self.clock = self.clock or itertools.count()
            return {**super().update(*args), "time": next(self.clock)}

    register(Mine)
    theirs(tmp_path / "unbroken", "Mine")
    with pytest.warns(UserWarning, match=r"cannot save.*algorithm\.clock is a count"):
        ours(tmp_path / "broken", "Mine", stop=4)
    assert os.listdir(tmp_path / "broken/job/saves") == ["unable.txt"]
    with pytest.warns(UserWarning, match="cannot save"):
        assert "Going on" not in ours(tmp_path / "broken", "Mine")
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


def test_a_stock_route_head_that_answers_for_itself(tmp_path, monkeypatch):
    algorithms = modules.load("algorithms")
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))
    monkeypatch.setattr(algorithms, "ALGORITHMS", list(algorithms.ALGORITHMS))
    monkeypatch.setattr(algorithms, "Neighbours", None, raising=False)
    registry.register_head("Neighbours", KNeighborsClassifier, {})
    add_heads(algorithms)
    assert_resumes(tmp_path, "Neighbours")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 1000)])
def test_a_damaged_save_falls_back_with_the_best_checkpoint_and_the_mean(tmp_path, damage):
    options, flags = "selected,averaged", {"steps": 9, "hparams": {**EARLY, "lr": 0.003}}
    ours(tmp_path / "unbroken", options=options, **flags)
    job = tmp_path / "broken" / "job"
    ours(job.parent, options=f"{options},resume", stop=6, steps=9, hparams=flags["hparams"])
    assert saved_steps(job / "saves") == [2, 4]
    damage(job / "saves" / "step4.pt")
    with (job / "results.jsonl").open("a") as file:
        file.write('{"args": {"half')
    with pytest.warns(UserWarning, match="step4.pt is damaged"):
        assert "save at step 2." in ours(job.parent, options=f"{options},resume", **flags)
    kept = sorted(path.name for path in job.glob("*.pkl"))
    assert kept == sorted(path.name for path in tmp_path.glob("unbroken/job/*.pkl"))
    for file in kept:
        assert_same(job.parent, tmp_path / "unbroken", file)


def test_the_best_checkpoint_of_each_save_outlasts_a_better_one(tmp_path, monkeypatch):
    misc, scores = modules.load("lib.misc"), iter(np.repeat([0.1, 0.2, 0.3, 0.15, 0.1], 8))
    monkeypatch.setattr(misc, "accuracy", lambda *_: float(next(scores)))
    ours(tmp_path, options="selected,resume", stop=4)
    ours(tmp_path, options="selected,resume")  # This time, step 4 is not the best.
    assert sorted(path.name for path in tmp_path.glob("job/*.pkl")) == [
        "model.pkl",
        "model_step2.pkl",
    ]


@pytest.mark.parametrize(
    ("change", "said"), [({"seed": 1}, "seed"), ({"options": "resume,averaged"}, "choice of")]
)
def test_a_save_of_another_job_is_not_used(tmp_path, change, said):
    ours(tmp_path / "unbroken", **change)
    ours(tmp_path / "broken", stop=4)
    with pytest.warns(UserWarning, match=f"starts again at step 0.*the (save_model|{said})"):
        ours(tmp_path / "broken", **change)
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


def rewrite(path, **changes):
    content = torch.load(path, weights_only=True)
    torch.save({**content, **{k: change(content[k]) for k, change in changes.items()}}, path)


def test_a_save_of_an_algorithm_that_has_since_gained_an_attribute_is_not_used(tmp_path, own):
    erm, register = own

    class Mine(erm):
        def __init__(self, *args):
            super().__init__(*args)
            vars(self).update(attributes)

    register(Mine)
    attributes = {}
    ours(tmp_path, "Mine", stop=2)
    attributes["added"] = 0
    with pytest.warns(UserWarning, match="algorithm's or torch's code has changed"):
        assert "Going on" not in ours(tmp_path, "Mine")


def test_version_1_of_a_save_spelled_out(tmp_path):
    counts, weight = [0], torch.zeros(2)
    inventory = Inventory({"counts": counts, "weight": weight}, packages=())
    nodes = [
        {"known": 0, "attributes": {}, "content": [7, ["node", 2]]},
        {"known": 1, "tensor": 0, "attributes": {}, "content": [True, None]},
        {"class": "builtins:set", "attributes": {}, "content": [["range", 0, 3, 1]]},
    ]
    header = {"step": 5, "job": {"seed": "0"}, "records": "{}\n", "batches": [[[1, 2]]]}
    graph = {"roots": {"counts": ["node", 0], "weight": ["node", 1]}, "nodes": nodes}
    content = {"header": json.dumps(header), "graph": json.dumps(graph), "tensors": [weight + 1]}
    torch.save({"format": 1, **content}, tmp_path / "step5.pt")
    assert list(files.sound_headers(tmp_path)) == [files.Header(**header)]
    inventory.restore(files.read_snapshot(tmp_path, 5))
    assert (counts, weight.tolist(), weight.requires_grad) == ([7, {range(3)}], [1, 1], True)


def test_a_pickle_in_a_save_is_not_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    torch.save({"format": 1, "header": Planted()}, tmp_path / "step5.pt")
    with pytest.warns(UserWarning, match="damaged"):
        assert not list(files.sound_headers(tmp_path))
    assert not os.listdir(tmp_path)


def test_a_save_names_no_foreign_class_and_a_newer_one_is_kept(tmp_path):
    ours(tmp_path, "DARE", stop=2)
    save = tmp_path / "job/saves/step0.pt"
    rewrite(save, format=lambda _: files.FORMAT + 1)
    with pytest.raises(UserError, match="newer dare-domainbed"):
        ours(tmp_path, "DARE")
    foreign = partial(re.sub, r"builtins:dict", "zipfile:ZipFile")
    rewrite(save, format=lambda _: files.FORMAT, graph=foreign)
    assert zipfile.is_zipfile(save)
    with pytest.warns(UserWarning, match="ZipFile is not one that a save may name"):
        ours(tmp_path, "DARE")


@pytest.mark.parametrize("options", ["resume", "selected"])
def test_half_a_checkpoint_of_a_killed_attempt_is_removed(tmp_path, options):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/.model_step2.pkl.0123.partial").write_bytes(b"half")
    ours(tmp_path, options=options)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_save_that_cannot_be_written_does_not_cost_the_job(tmp_path):
    (tmp_path / "job/saves/step2.pt/in the way").mkdir(parents=True)
    with swapped(files, "saved_steps", lambda _: []), pytest.warns(UserWarning, match="Step 2 c"):
        ours(tmp_path)
    assert (tmp_path / "job/done").exists()


def test_a_forks_own_variables_are_found_and_another_loop_is_named(monkeypatch):
    source = train_script._source().decode()
    assert (train_script.fault(), train_script.carried_variables()) == (None, {"algorithm"})
    fork = source.replace("    last_results_keys = None", "    best, seen = 0, {}").replace(
        "            start_step = step + 1", "            best += 1; seen['a'].append(1)"
    )
    monkeypatch.setattr(train_script, "_source", fork.encode)
    assert train_script.carried_variables() == {"algorithm", "best", "seen"}
    monkeypatch.setattr(train_script, "_source", source.replace("(start_step, ", "(").encode)
    assert "no top-level loop" in train_script.fault()


def test_needed_splits_alone_are_scored_and_both_collectors_read_them(tmp_path):
    for envs in [*itertools.combinations(range(4), 1), *itertools.combinations(range(4), 2)]:
        words = ["--output_dir", str(tmp_path / str(envs)), "--test_envs", *map(str, envs)]
        options = [] if envs == (3,) else ["needed"]  # A sweep may turn it on midway.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            wrapper.train(options, [*words, "--dataset", "DebugDigits", "--steps", "1"])
    for [record] in (
        one for one in records(tmp_path).values() if one[0]["args"]["test_envs"] != [3]
    ):
        scored = {key for key in record if key.endswith("_acc")}
        inside = {f"env{env}_in_acc" for env in record["args"]["test_envs"]}
        assert scored == inside | {f"env{env}_out_acc" for env in range(4)}
        assert record["args"]["evaluate"] == "needed"
    tables = stock.collect(tmp_path)
    for rule, title in [
        ("train_domain", "training-domain validation set"),
        ("leave_one_out", "leave-one-domain-out cross-validation"),
        ("oracle", "test-domain validation set (oracle)"),
    ]:
        expected = float(tables[title, "DebugDigits", "ERM"][-1])
        assert leaderboard(tmp_path, rule=rule)["ERM", "Avg"] == pytest.approx(expected, abs=0.051)
