"""Calls in one process, as in a notebook: a name always means what it means now."""

import importlib
import os
import shutil
import sys

import pytest

from dare_domainbed import plugins
from dare_domainbed.data import image_folders
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import checkout, declarations, modules, own_algorithms
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.host.job_data import DatasetSpec
from dare_domainbed.isolation import isolated
from support import data

HEAD = """from sklearn.neighbors import KNeighborsClassifier
from dare_domainbed import register_head
from sizes import SIZE
register_head("{name}", lambda: KNeighborsClassifier(SIZE), {{}})
"""
ALGORITHM = """from domainbed.algorithms import ERM
from dare_domainbed import register_algorithm
class Mine(ERM): pass
register_algorithm("Mine", Mine, {{"size": ({size}, None)}})
"""


@pytest.fixture(autouse=True)
def _own_catalog(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))


def plugin(folder, size, name="Mine", module="mine"):
    folder.mkdir(exist_ok=True)
    (folder / f"{module}.py").write_text(HEAD.format(name=name))
    (folder / "sizes.py").write_text(f"SIZE = {size}")
    return str(folder)


def size_and_revision(folder):
    with isolated():
        plugins.declare(["mine"], [folder])
        spec = registry.head_spec("Mine")
        return spec.build({}).n_neighbors, spec.revision


def test_each_call_gets_its_own_plugin_as_it_is_now(tmp_path):
    path = list(sys.path)
    first = size_and_revision(plugin(tmp_path / "a", 1))
    other = size_and_revision(plugin(tmp_path / "b", 2))
    assert (first[0], other[0]) == (1, 2)
    assert first[1] != other[1]
    assert size_and_revision(plugin(tmp_path / "a", 2)) == other  # Edited within the second.
    assert (registry.is_head("Mine"), "mine" in sys.modules, sys.path) == (False, False, path)


def test_a_plugin_that_was_imported_before_is_run_again_and_put_back(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugin(tmp_path / "a", 1))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    imported = importlib.import_module("mine")
    assert size_and_revision(plugin(tmp_path / "b", 2))[0] == 2
    assert size_and_revision(plugin(tmp_path / "a", 3))[0] == 3
    assert registry.head_spec("Mine").build({}).n_neighbors == 1
    assert sys.modules.pop("mine") is imported
    del sys.modules["sizes"]


def test_a_plugin_that_failed_works_once_it_is_mended(tmp_path):
    folder = plugin(tmp_path, 1, "Half")
    with (tmp_path / "mine.py").open("a") as file:
        file.write("1 / 0")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        size_and_revision(folder)
    assert not registry.is_head("Half")
    assert size_and_revision(plugin(tmp_path, 1))[0] == 1


def test_one_call_cannot_have_two_meanings_for_a_name(tmp_path):
    plugins.declare(["mine"], [plugin(tmp_path / "a", 1)])
    with pytest.raises(UserError, match=r"'mine' is both .* which differ"):
        plugins.declare(["mine"], [plugin(tmp_path / "b", 1, "Other")])
    plugins.declare(["second"], [plugin(tmp_path / "a", 1, module="second")])
    with pytest.raises(UserError, match="'Mine' is already registered, by mine"):
        plugins.load()


def test_a_name_that_one_file_registers_twice_is_refused(tmp_path):
    folder = plugin(tmp_path, 1)
    (tmp_path / "mine.py").write_text(2 * HEAD.format(name="Mine"))
    with pytest.raises(UserError, match="already registered"):
        size_and_revision(folder)


@pytest.mark.parametrize("name", ["DARE", "ERMProbe"])
def test_a_built_in_head_cannot_be_replaced(name):
    with pytest.raises(UserError, match="already registered"):
        registry.register_head(name, dict, {})


@pytest.mark.domainbed
def test_a_name_may_be_one_specs_head_and_anothers_algorithm(tmp_path):
    algorithms = modules.load("algorithms")
    before = list(algorithms.ALGORITHMS)
    for size in (1, 2):
        with isolated():
            plugins.declare(["mine"], [plugin(tmp_path, size)])
            assert algorithms.get_algorithm_class("Mine").head_name == "Mine"
        (tmp_path / "mine.py").write_text(ALGORITHM.format(size=size))
        with isolated():
            plugins.declare(["mine"], [str(tmp_path)])
            assert default_hparams("Mine", "PACS")["size"] == size
    with pytest.raises(NotImplementedError):
        algorithms.get_algorithm_class("Mine")
    assert set(algorithms.ALGORITHMS) <= set(before)


@pytest.mark.domainbed
def test_a_cell_that_registers_an_algorithm_can_be_run_again():
    algorithms, notebook, digests = modules.load("algorithms"), {"__name__": "__main__"}, []
    try:
        for size in (1, 2, 1):
            exec(ALGORITHM.format(size=size), notebook)
            assert algorithms.get_algorithm_class("Mine") is notebook["Mine"]
            assert default_hparams("Mine", "PACS")["size"] == size
            digests.append(own_algorithms.added("Mine").digests.current)
        assert digests[0] == digests[2] != digests[1]
        assert algorithms.ALGORITHMS.count("Mine") == 1
    finally:
        own_algorithms._put(algorithms, "Mine", None)


@pytest.mark.domainbed
def test_a_datasets_name_follows_its_folder(tmp_path):
    dataset = DatasetSpec("Pets", {}, None)
    for domains in ("ab", "xyz"):
        with isolated():
            image_folders.declare({"Pets": data.image_folder(tmp_path / domains, domains)})
            assert list(domains) == dataset.build().ENVIRONMENTS
    with pytest.raises(NotImplementedError):
        dataset.build()


@pytest.mark.domainbed
def test_a_fork_is_read_again_in_each_call(tmp_path, monkeypatch):
    fork = shutil.copytree(
        checkout.root() / "domainbed", tmp_path / "domainbed", ignore=lambda *_: ["test", "results"]
    )
    monkeypatch.setattr(checkout, "root", lambda: tmp_path)
    for name in ("First", "Second"):
        with (fork / "algorithms.py").open("a") as file, isolated():
            print(f"\nclass {name}: pass\nALGORITHMS.append('{name}')", file=file, flush=True)
            assert declarations.builtin_algorithms()[-1] == name


@pytest.mark.domainbed
def test_a_second_checkout_is_refused(tmp_path, monkeypatch):
    modules.load("algorithms")
    monkeypatch.setattr(checkout.hook, "found_by_variable", {str(checkout.root())})
    (tmp_path / "domainbed" / "lib").mkdir(parents=True)
    os.environ["DOMAINBED_DIR"] = str(tmp_path)
    with pytest.raises(UserError, match="Start Python again"):
        checkout.root()
