"""A digest follows all that the user wrote, and nothing else."""

import ast
import hashlib
import importlib
import os
import sys
from functools import partial

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from dare_domainbed import plugins
from dare_domainbed.heads import registry
from dare_domainbed.isolation import isolated
from dare_domainbed.user_code import syntax

START = """import dataclasses, json, os, torch, numpy as np
from functools import partial, wraps
from pathlib import Path
from sklearn.neighbors import KNeighborsClassifier as Near
from dare_domainbed import register_head
HERE = Path(__file__).parent
"""
READS_X = """
def make(): return X
register_head("Mine", make, {})
"""
FILES = {
    "config.json": '{"size": 7}',
    "helper.py": "import os\nCORES = os.cpu_count()\nSIZE = 7\ndef size(): return 7\n",
}


@pytest.fixture
def revision(tmp_path, monkeypatch):
    """Give the revision of a plugin in a new folder, on a machine with this many of everything."""

    def of(code, edit=str, machine=1):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        whole = START + code + ("" if "register_head(" in code else READS_X)
        for name, text in {**FILES, "mine.py": whole}.items():
            (folder / name).write_text(edit(text))
        with monkeypatch.context() as patch, isolated():
            patch.setattr(os, "cpu_count", lambda: machine)
            patch.setattr(torch.cuda, "is_available", lambda: machine > 1)
            patch.setenv("SLURM_CPUS_PER_TASK", str(machine))
            patch.setenv("MY_SIZE", edit("7"))
            plugins.declare(["mine"], [str(folder)])
            return registry.head_spec("Mine").revision

    return of


# In each, 7 decides the result. The plugin's folder and the machine may change other values.
SEVENS = {
    "named like a device": "PER_DEVICE_C = 7\nX = PER_DEVICE_C",
    "a device that is stated": "X = 'cuda:7'",
    "from the GPU": "X = 7 if torch.cuda.is_available() else 0",
    "times the cores": "N = 7\nX = N * os.cpu_count()",
    "under an alias": "from os import cpu_count as n\nX = n() + 7",
    "in a branch": "if torch.cuda.is_available():\n    part = 7\n    X = part\nelse:\n    X = 0",
    "by a function": "def pick(): return os.cpu_count() + 7\nX = pick()",
    "by a global": "def pick():\n    global X\n    X = os.cpu_count() + 7\npick()",
    "from Slurm": "X = int(os.environ.get('SLURM_CPUS_PER_TASK', 7))",
    "from a setting": "X = int(os.environ['MY_SIZE'])",
    "from a setting or the cores": "X = os.getenv('MY_SIZE'), os.cpu_count()",
    "a path": "X = HERE / 'weights7.pt'",
    "a path as text": "X = os.path.join(os.path.dirname(os.path.abspath(__file__)), '7')",
    "from a config": "X = json.loads((HERE / 'config.json').read_text())['size']",
    "from an open config": "with open(HERE / 'config.json') as f:\n    X = json.load(f)",
    "from a config by a function": (
        "def get(p): return json.load(open(p))\nX = get(HERE / 'config.json')"
    ),
    "config times cores": (
        "C = json.load(open(HERE / 'config.json'))\nX = C['size'] * os.cpu_count()"
    ),
    "config and cores": "X = json.load(open(HERE / 'config.json'))\nX['n'] = os.cpu_count()",
    "config over cores": (
        "X = {'size': os.cpu_count()}\nX.update(json.load(open(HERE / 'config.json')))"
    ),
    "a config object": (
        "class C:\n    def __init__(self):\n        self.n = os.cpu_count()\n"
        "        self.all = json.load(open(HERE / 'config.json'))\nX = C()"
    ),
    "a dataclass": (
        "@dataclasses.dataclass\nclass C:\n    a: int\n    n: int = os.cpu_count()\nX = C(7)"
    ),
    "a name used twice": "n = 7\nX = n * os.cpu_count()\nn = 0",
    "from a helper": "from helper import CORES, SIZE\nX = CORES, SIZE",
    "from all of a helper": "from helper import *\ndef X(): return CORES, size()",
    "through a helper": "import helper\ndef X(): return helper.CORES, helper.size()",
    "a whole helper": "import helper\ndef X(): return getattr(helper, 'SIZE')",
    "an optional helper": "try:\n    from helper import SIZE as X\nexcept ImportError:\n    X = 0",
    "imported late": "def X():\n    from helper import SIZE\n    return SIZE",
    "an attribute": "class X:\n    n = os.cpu_count()\n    size = 7",
    "an attribute set later": "class X: pass\nX.n = os.cpu_count()\nX.size = 7",
    "a default": "N = os.cpu_count()\ndef X(n=N, *, size=7): return n",
    "a closure": (
        "def outer(size):\n    n = os.cpu_count()\n    return lambda: (n, size)\nX = outer(7)"
    ),
    "passed to a closure": (
        "def outer(n, size): return lambda: (n, size)\nX = outer(os.cpu_count(), 7)"
    ),
    "decorated": (
        "def deco(f):\n    @wraps(f)\n    def g(): return f() + 7\n    return g\n@deco\n"
        "def X(): return 1"
    ),
    "cached": "import functools\n@functools.cache\ndef X(): return 7",
    "a large tensor": "X = torch.zeros(5000)\nX[2500] = 7",
    "a seed": "X = np.random.default_rng(7)",
    "one lambda of two": "_, X = (lambda: 1), (lambda: 7)",
    "an argument": "register_head('Mine', partial(Near, n_neighbors=7, n_jobs=os.cpu_count()), {})",
    "a function's argument": (
        "def add(k):\n"
        "    register_head('Mine', partial(Near, k, n_jobs=os.cpu_count()), {})\nadd(7)"
    ),
    "a loop's variable": (
        "for name, k in ('Mine', 7), ('Other', 1):\n"
        "    made = partial(Near, k, n_jobs=os.cpu_count())\n    register_head(name, made, {})"
    ),
    "an hparam": (
        "register_head('Mine', Near, {'head_n_jobs': (os.cpu_count(), None), 'head_p': (7, None)})"
    ),
    "a draw": "register_head('Mine', Near, {'head_p': (1, lambda r: r.randint(7))})",
}


@pytest.mark.parametrize("case", SEVENS)
def test_an_edit_counts_and_the_machine_and_the_folder_do_not(revision, case):
    first = revision(SEVENS[case])
    assert revision(SEVENS[case], machine=4) == first
    assert revision(SEVENS[case], lambda text: text.replace("7", "8")) != first


PLAIN = """
def unused(): return 1
scale = 1
class Mine(Near):
    def predict(self, X):
        scale = {'a': 2, 'b': (lambda: 3)}
        return f'{X!r:>{scale}}' 'tail'
register_head('Mine', Mine, {'head_p': (1, lambda r: r.randint(9)), 'head_n_jobs': (1, None)})
"""
DRESSED = '''
def unused(): return 2
scale = 5  # The method has a local of this name.


class Mine(Near):
    """A docstring."""

    def predict(self, X: np.ndarray) -> str:
        """Another."""
        # A comment.
        scale = {
            "a": 0x2,
            "b": lambda: 3,
        }
        return f"{X!r:>{scale}}tail"


register_head(
    "Mine",
    Mine,
    {"head_p": (1, lambda random: random.randint(9)), "head_n_jobs": (1, None)},
)
'''


def test_comments_docstrings_formatting_and_unused_code_do_not_count(revision):
    assert revision(PLAIN) == revision(DRESSED)


def test_the_digest_is_the_same_in_every_version_of_python(revision):
    """Stored results depend on these values. The suite runs on each supported version."""
    text = syntax.normalized(ast.parse(START + DRESSED + "\n".join(SEVENS.values())))
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == "0188b7c65ffc"
    assert [revision(code) for code in (PLAIN, SEVENS["a dataclass"])] == ["63ed6a", "e62d1c"]


def test_a_librarys_function_counts_by_its_name(revision):
    assert revision("from torch import tanh as X") != revision("from torch import relu as X")


def test_a_file_that_was_edited_since_its_import_does_not_pass_for_the_edit(
    revision, tmp_path, monkeypatch
):
    edited = revision("def X(): return 88")
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "imported.py").write_text(START + "def X(): return 7" + READS_X)
    importlib.import_module("imported")
    (tmp_path / "imported.py").write_text(START + "def X(): return 88" + READS_X)
    assert registry.head_spec("Mine").revision != edited
    del sys.modules["imported"]


CELL = """
class Mine(Near):
    def predict(self, X):
        return X * SCALE + 1
register_head("Mine", Mine, {})
"""


def test_a_notebooks_head_follows_its_cells(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))
    notebook = {"__name__": "__main__", "Near": KNeighborsClassifier, "partial": partial}

    def revision_after(cell):
        exec("from dare_domainbed import register_head\n" + cell, notebook)
        with isolated():
            return registry.head_spec("Mine").revision

    first = revision_after("SCALE = 1" + CELL)
    assert revision_after("# Again." + CELL) == first
    assert (
        len({first, revision_after(CELL.replace("+ 1", "+ 2")), revision_after("SCALE = 2")}) == 3
    )


def test_what_an_unknown_library_gives_for_a_path_counts_by_its_value(revision):
    by_function = "import linecache\nX = linecache.getline(str(HERE / 'config.json'), 1)"
    by_object = (
        "import importlib.machinery as m\nfiles = m.SourceFileLoader('a', 'b')\n"
        "X = files.get_data(HERE / 'config.json')"
    )
    for code in (by_function, by_object):
        assert revision(code) == revision(code) != revision(code, lambda t: t.replace("7", "8"))
