"""What release 3 hashed of a user's code. Its results are judged by this, so it may never change.

It takes source as it is written, comments too, and skips constants that are named like a device.
"""

import enum
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dare_domainbed.user_code.modules import files_behind, imports_of_file, is_the_users
from dare_domainbed.user_code.reach import Code, is_code, is_data, unwrapped

_SKIPPED_NAME = re.compile(r"cuda|gpu|device|n_jobs|workers|threads", re.IGNORECASE)
_SKIPPED_VALUE = re.compile(r"(device\(type=)?'(cpu|cuda|mps)\b.*")


def _opened(value: Any) -> Any:
    """Give the parts of a compound value as a list or a tuple. Any other value is given back."""
    if isinstance(value, partial):
        return [value.func, *value.args, value.keywords]
    if hasattr(value, "get_params"):
        return [type(value), value.get_params(deep=False)]
    if is_the_users(type(value).__module__) and not isinstance(value, enum.Enum | Collection):
        return [type(value), getattr(value, "__dict__", None) or repr(value)]
    if isinstance(value, dict):
        return sorted(value.items(), key=repr)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value


def _parts(value: Any, inside: tuple[int, ...] = ()) -> Iterator[Any]:
    """Give the classes and functions in a value, and its other parts as text."""
    if id(value) in inside:
        return
    inside = (*inside, id(value))
    value = unwrapped(value)
    if is_code(value):
        yield value
        return
    value = _opened(value)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, inside)
    elif hasattr(value, "tobytes"):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif not _SKIPPED_VALUE.fullmatch(repr(value)):
        yield re.sub(r" at 0x\w+", "", repr(value))


def _constants(owner: Any, names: Collection[str]) -> dict[str, Any]:
    constants = {}
    for name, value in vars(owner).items():
        if name in names and is_data(name, value) and not _SKIPPED_NAME.search(name):
            constants[name] = value
    return constants


def _values_held(code: Code) -> Iterator[Any]:
    """Give the constants, class attributes, defaults and closures that the code can read."""
    for cls in code.classes:
        yield _constants(cls, vars(cls))
    for module, names in code.modules.items():
        yield _constants(module, names)
    for function in code.functions:
        yield function.__defaults__, function.__kwdefaults__
        with suppress(ValueError):  # A cell may be empty.
            held = [cell.cell_contents for cell in function.__closure__ or ()]
            yield [value for value in held if not inspect.ismodule(value)]


def _digests_of_inner_imports(definition: Any) -> list[str]:
    """Hash the user's files that a class or a function imports when it runs."""
    lines, first_line = inspect.getsourcelines(definition)
    module = sys.modules[definition.__module__]
    statements = []
    for statement in imports_of_file(getattr(module, "__file__", None) or ""):
        if first_line <= statement.lineno < first_line + len(lines):
            statements.append(statement)
    files = files_behind(statements, module.__package__)
    return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files]


def _sources_behind(value: Any, packages: Collection[str] = ()) -> list[str]:
    """Give all that the user wrote and that a value depends on: code, constants and arguments."""
    roots: list[Any] = []
    parts = list(_parts([value]))
    while True:
        new_roots = [part for part in parts if is_code(part) and part not in roots]
        if not new_roots:
            break
        roots += new_roots
        parts = list(_parts([value, *_values_held(Code(roots, packages))]))
    code = Code(roots, packages)
    texts = [part if isinstance(part, str) else part.__qualname__ for part in parts]
    definitions: list[Any] = [*code.classes, *code.functions]
    for definition in definitions:
        with suppress(OSError, TypeError, KeyError):  # It was typed at a prompt.
            source = inspect.getsource(definition)
            texts.append(source)
            if "import " in source:
                texts += _digests_of_inner_imports(definition)
    return texts


def _digest(parts: list[Any]) -> str:
    """Hash as release 3 did. What it could not hash has no stored result, and gives nothing."""
    try:
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
    except TypeError:
        return ""


def head_digest(estimator: Any, draws: Sequence[Mapping[str, Any]], adapts: bool) -> str:
    return _digest([_sources_behind(estimator), draws, adapts])


def algorithm_digest(
    algorithm: type, packages: Collection[str], parent: str, draws: Sequence[Mapping[str, Any]]
) -> str:
    return _digest([parent, _sources_behind(algorithm, packages), draws])
