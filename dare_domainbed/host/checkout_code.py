"""The digest of an algorithm that is written in the checkout's own algorithms.py.

It covers the class, whatever that reaches in the checkout's files, and the draws of the hparams
that this code names. So an edit of one algorithm leaves the others as they are. It is taken from
the source, since the imported modules hold our patches, and may be older than their files.
"""

import ast
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import numpy as np

from dare_domainbed import plugins
from dare_domainbed.devices import random_state_kept
from dare_domainbed.files import json_digest
from dare_domainbed.host import checkout, declarations, modules
from dare_domainbed.host.upstream import DIGESTS
from dare_domainbed.user_code import syntax
from dare_domainbed.user_code.modules import import_statements
from dare_domainbed.user_code.scopes import Scope

# Stored digests depend on these five.
_DIGEST_LENGTH = 12
_DATASETS_DRAWN = ("PACS", "RotatedMNIST")  # The registry has one space for each size of image.
_DRAWS_HASHED = 8
_SIGNIFICANT_DIGITS = 10  # Machines may round a power differently in its last digit.
_READ_BY_EVERY_JOB = {"batch_size", "class_balanced", "data_augmentation"}

_ALGORITHMS = "domainbed.algorithms"
Name = tuple[str, ...]  # A dotted name, in parts.


def _file_of(module: str) -> Path | None:
    """Find a module among the checkout's files."""
    place = checkout.root().joinpath(*module.split("."))
    for file in (place.with_suffix(".py"), place / "__init__.py"):
        if file.is_file():
            return file
    return None


@plugins.cached_in_call
def _scope_of(module: str) -> Scope | None:
    """Give the statements of one of the checkout's modules. Any other has none."""
    file = _file_of(module)
    if file is None:
        return None
    text = declarations.algorithms_source() if module == _ALGORITHMS else file.read_bytes()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing it gives them.
            return Scope(ast.parse(text).body, {})
    except (SyntaxError, ValueError):  # Importing it will say so.
        return None


def _imported(statement: ast.Import | ast.ImportFrom, module: str) -> Iterator[tuple[str, Name]]:
    """Give each name that an import in `module` binds, with the full name that it stands for."""
    start: Name = ()
    if isinstance(statement, ast.ImportFrom):
        file = _file_of(module)
        is_package = file is not None and file.name == "__init__.py"
        package = module if is_package else module.rpartition(".")[0]
        with suppress(ImportError):
            written = "." * statement.level + (statement.module or "")
            start = tuple(resolve_name(written, package).split("."))
    for alias in statement.names:
        parts = tuple(alias.name.split("."))
        if alias.name == "*":
            yield "*", start
        elif alias.asname:
            yield alias.asname, start + parts
        else:
            yield parts[0], start + parts[:1]


class _Reach:
    """The statements in the checkout that an algorithm's class leads to."""

    def __init__(self, algorithm: str) -> None:
        self.texts: set[str] = set()
        self.strings: set[str] = set()
        self._entered: set[ast.AST] = set()
        self._looked_up: set[tuple[str, Name]] = set()
        self._look_up(_ALGORITHMS, (algorithm,))

    def _look_up(self, module: str, name: Name) -> None:
        """Follow a name that is read in a module."""
        scope = _scope_of(module)
        if scope is None or (module, name) in self._looked_up:
            return
        self._looked_up.add((module, name))
        for statement in scope.statements_of(name[0]) or scope.statements_of("*"):
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                self._enter(module, statement)
                continue
            for bound, full_name in _imported(statement, module):
                if bound == "*":
                    self._follow(full_name + name)
                elif bound == name[0]:
                    self.texts.add(f"{bound} is {'.'.join(full_name)}")
                    self._follow(full_name + name[1:])

    def _follow(self, full_name: Name) -> None:
        """Follow a name into the module that holds it. A module that is used whole counts whole."""
        for length in range(len(full_name), 0, -1):
            module = ".".join(full_name[:length])
            scope = _scope_of(module)
            if scope is None:
                continue
            if length < len(full_name):
                self._look_up(module, full_name[length:])
            else:
                for statement in scope.body:
                    self._enter(module, statement)
            return

    def _enter(self, module: str, statement: ast.AST) -> None:
        """Note a statement, and follow what it reads and imports."""
        if statement in self._entered:
            return
        self._entered.add(statement)
        self.texts.add(syntax.normalized([statement]))
        docstrings = set()
        for node in ast.walk(statement):
            if isinstance(node, ast.Expr):
                docstrings.add(node.value)
            elif isinstance(node, ast.Constant) and node not in docstrings:
                self.strings.add(str(node.value))
        for name in syntax.names_read([statement]):
            self._look_up(module, name)
        for inner in import_statements(statement):
            for _, full_name in _imported(inner, module):
                self._follow(full_name)


_reach = plugins.cached_in_call(_Reach)


def hparams_named(algorithm: str) -> set[str]:
    """Give the strings in an algorithm's code, among which are the hparams that it reads."""
    return _reach(algorithm).strings | _READ_BY_EVERY_JOB


def _as_text(value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        return _as_text(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    return f"{value:.{_SIGNIFICANT_DIGITS}g}" if isinstance(value, float) else str(value)


def digests_of_draws(draws: list[Any], keys: Collection[str]) -> dict[str, str]:
    """Give a digest of each of these hparams' values. One that is always off counts as absent."""
    digests = {}
    for key in sorted(keys):
        values = [draw.get(key) for draw in draws]
        if any(value is not None and value is not False for value in values):
            digests[key] = json_digest(_as_text(values))[:_DIGEST_LENGTH]
    return digests


@plugins.cached_in_call
def first_draws(algorithm: str) -> list[Any]:
    """Give the hparams that stand for an algorithm's search space in the checkout's registry."""
    registry = modules.as_on_disk("hparams_registry")
    draws = []
    with random_state_kept():  # A fork's registry may draw from the global generators.
        random.seed(0)
        np.random.seed(0)
        for dataset in _DATASETS_DRAWN:
            with suppress(Exception):  # A fork's registry may refuse a dataset that it never uses.
                draws.append(registry.default_hparams(algorithm, dataset))
                for seed in range(1, _DRAWS_HASHED):
                    draws.append(registry.random_hparams(algorithm, dataset, seed))
    return draws


def digest(algorithm: str) -> str:
    """Give the digest of one of the checkout's algorithms, as its files are now."""
    draws = digests_of_draws(first_draws(algorithm), hparams_named(algorithm))
    return json_digest([sorted(_reach(algorithm).texts), draws])[:_DIGEST_LENGTH]


def is_upstreams(algorithm: str) -> bool:
    """Say whether the algorithm is as upstream has it. Its jobs then record no digest."""
    return DIGESTS.get(algorithm) == digest(algorithm)
