"""The digest of an algorithm in a fork's own files."""

import shutil
from pathlib import Path

import pytest

from dare_domainbed.host import checkout, checkout_code, declarations, modules
from dare_domainbed.host.upstream import DIGESTS
from dare_domainbed.isolation import isolated
from dare_domainbed.store import launches
from support import fake_sweeps
from support.commands import leaderboard

pytestmark = pytest.mark.domainbed
FORKED = """
from domainbed.lib import helpers
STRENGTH = 2
class Forked(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(helpers.blur(minibatches, STRENGTH * self.hparams["width"]))
ALGORITHMS.append("Forked")
"""
DRAW = "    _hparam('width', 1, lambda r: r.uniform(0, 2))\n    return hparams"


def test_upstreams_algorithms_have_the_digests_that_are_listed():
    if checkout.commit() != "b93c22a1cfc3":
        pytest.skip("The checkout is not the commit that the table is of.")
    assert list(DIGESTS) == declarations.builtin_algorithms()
    assert [name for name in DIGESTS if not checkout_code.is_upstreams(name)] == []


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Give a function that edits a fork, and says which of two digests have changed by that."""
    registry = modules.load("hparams_registry")
    package = tmp_path / "domainbed"
    for file in checkout.root().glob("domainbed/**/*.py"):
        copy = tmp_path / file.relative_to(checkout.root())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    monkeypatch.setattr(checkout, "root", lambda: tmp_path)
    monkeypatch.setattr(registry, "__file__", str(package / "hparams_registry.py"))

    @isolated()
    def digests():
        return {name: checkout_code.digest(name) for name in ("ERM", "Forked")}

    known = {}

    def edit(file, old, new):
        path = package / file
        text = path.read_text() if path.exists() else ""
        assert old in text
        path.write_text(text.replace(old, new, 1) if old else text + new)
        before = dict(known)
        known.update(digests())
        return {name for name in known if known[name] != before.get(name)}

    edit("lib/helpers.py", "", "def blur(x, by): return x\ndef other(): return 1\n")
    assert edit("algorithms.py", "", FORKED) == {"Forked"}
    return edit


def test_a_digest_covers_what_the_class_reaches_and_nothing_else(fork):
    assert fork("hparams_registry.py", "    return hparams", DRAW) == {"Forked"}
    assert fork("hparams_registry.py", "uniform(0, 2)", "uniform(0, 3)") == {"Forked"}
    assert fork("algorithms.py", "STRENGTH = 2", "STRENGTH = 3  # Stronger.") == {"Forked"}
    assert fork("algorithms.py", "# Stronger.", "# Much stronger.") == set()
    assert fork("lib/helpers.py", "return x", "return x[:by]") == {"Forked"}
    assert fork("lib/helpers.py", "return 1", "return 2") == set()
    assert fork("networks.py", "return MNIST_CNN(", "return 2 * MNIST_CNN(") == {"ERM", "Forked"}


def test_jobs_with_no_digest_share_a_row_with_one_digest_but_two_digests_do_not(tmp_path):
    def add(env, code):
        inputs = {"code": code, "code_is_the_checkouts": True} if code else {}
        line = fake_sweeps.record("Forked", [env], 0, 0.5, dare_inputs=inputs)
        fake_sweeps.write_job(Path(tmp_path), [line])
        return {row for row, _ in leaderboard(tmp_path)}

    add(0, "")
    assert add(1, "aaaaaa") == {"Forked"}
    assert len(add(2, "bbbbbb")) > 1


def test_upstreams_jobs_share_no_row_with_a_forks_edit_if_a_launch_noted_their_code(tmp_path):
    plain = fake_sweeps.write_job(tmp_path / "a", [fake_sweeps.record("CORAL", [0], 0, 0.5)])
    code = {"CORAL": launches.LaunchedCode("CORAL", DIGESTS["CORAL"], {})}
    launches.record(plain.parent, launches.Launch(None, {}, {}, code=code), [plain.name])
    inputs = {"code": "bbbbbb", "code_is_the_checkouts": True}
    edited = fake_sweeps.record("CORAL", [0], 0, 0.7, dare_inputs=inputs)
    fake_sweeps.write_job(tmp_path / "b", [edited])
    scores = leaderboard(tmp_path / "a", tmp_path / "b")
    assert {row for row, _ in scores} == {"CORAL", "CORAL (code=bbbbbb)"}
