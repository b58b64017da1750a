"""The checkout's datasets and algorithms, read from its source.

Importing them would load torch: seconds and most of a gigabyte, on a login node, for a few names.
"""

import ast
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dare_domainbed.data import digits, image_folders
from dare_domainbed.data.manifests import domains_of, is_manifest
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout, modules


@dataclass(frozen=True)
class Declared:
    """What a dataset's class says of it."""

    environments: tuple[str, ...] | None = None
    folder: str | None = None
    """For a folder of images, its name inside the data_dir."""
    needs_data: bool = True
    n_steps: int | None = None
    checkpoint_freq: int | None = None


def _parse(name: str) -> list[ast.stmt]:
    checkout.require_upstream_layout()
    return ast.parse((checkout.root() / "domainbed" / name).read_bytes()).body


def _constants(body: list[ast.stmt]) -> dict[str, Any]:
    values = {}
    for node in body:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            with suppress(ValueError, TypeError):
                values[node.targets[0].id] = ast.literal_eval(node.value)
    return values


def _image_folder(node: ast.ClassDef) -> str | None:
    """Find X in `self.dir = os.path.join(root, X)`."""
    for step in ast.walk(node):
        match step:
            case ast.Assign(
                targets=[ast.Attribute(attr="dir")],
                value=ast.Call(args=[ast.Name(), ast.Constant(value=str(folder))]),
            ):
                return folder.rstrip("/")
    return None


@cache
def builtin_datasets() -> dict[str, Declared]:
    body = _parse("datasets.py")
    classes: dict[str, Declared] = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            bases = [base.id for base in node.bases if isinstance(base, ast.Name)]
            inherited = next((classes[base] for base in bases if base in classes), Declared())
            constants = _constants(node.body)
            names = constants.get("ENVIRONMENTS") or inherited.environments
            is_folder = "MultipleEnvironmentImageFolder" in bases
            classes[node.name] = Declared(
                tuple(map(str, names)) if names else None,
                _image_folder(node) if is_folder else inherited.folder,
                "Debug" not in node.name,
                constants.get("N_STEPS", inherited.n_steps),
                constants.get("CHECKPOINT_FREQ", inherited.checkpoint_freq),
            )
    listed = _constants(body).get("DATASETS", classes)
    found = {name: classes.get(name, Declared()) for name in listed}
    ours = Declared(digits.DOMAIN_NAMES, None, False, digits.N_STEPS, digits.CHECKPOINT_FREQ)
    return {"DebugDigits": ours, **found}


def _schedule(dataset: str) -> Declared:
    """A user's own dataset has PACS's."""
    name = "PACS" if dataset in image_folders.declared() else dataset
    return builtin_datasets().get(name, Declared())


def default_steps(dataset: str) -> int | None:
    return _schedule(dataset).n_steps


def default_checkpoint_freq(dataset: str) -> int | None:
    return _schedule(dataset).checkpoint_freq


@cache
def builtin_algorithms() -> list[str]:
    body = _parse("algorithms.py")
    classes = [node.name for node in body if isinstance(node, ast.ClassDef)]
    listed = _constants(body).get("ALGORITHMS", classes)
    # A fork may add to the list afterwards: with append, extend, insert or +=.
    changes = (node for node in body if not isinstance(node, ast.ClassDef | ast.FunctionDef))
    parts = (ast.walk(node) for node in changes if "ALGORITHMS" in ast.unparse(node))
    named = (one.value for part in parts for one in part if isinstance(one, ast.Constant))
    return list(dict.fromkeys([*listed, *(str(name) for name in named if name in classes)]))


def own_datasets() -> dict[str, Path]:
    own = image_folders.declared()
    if name := min(own.keys() & builtin_datasets().keys(), default=""):
        raise UserError(f"DomainBed already has a dataset named {name}. Give yours another name.")
    return own


def image_folder(dataset: str, data_dir: Path | None) -> Path | None:
    """Give the dataset's domain/class/image folder, if it has one."""
    if dataset in own_datasets():
        return own_datasets()[dataset]
    folder = builtin_datasets().get(dataset, Declared()).folder
    return data_dir / folder if folder and data_dir else None


def environments(dataset: str) -> tuple[str, ...] | None:
    if (folder := own_datasets().get(dataset)) and folder.exists():
        return tuple(domains_of(folder))
    return builtin_datasets().get(dataset, Declared()).environments


def n_environments(dataset: str) -> int:
    if folder := own_datasets().get(dataset):
        return len(domains_of(folder))
    return len(environments(dataset) or ()) or modules.load("datasets").num_environments(dataset)


@cache
def _definitions() -> dict[str, str]:
    found = (n for n in _parse("algorithms.py") if isinstance(n, ast.ClassDef | ast.FunctionDef))
    return {node.name: ast.unparse(node) for node in found}


@cache
def hparams_read(algorithm: str) -> set[str]:
    """Give the hparams that a job of this algorithm reads. Some are not in the registry."""
    sources, reached = _definitions(), [algorithm]
    for name in reached:  # The list grows as it is read.
        reached += set(re.findall(r"\w+", sources.get(name, ""))) & sources.keys() - {*reached}
    package = checkout.root() / "domainbed"
    shared = (package / name for name in ("networks.py", "datasets.py", "scripts/train.py"))
    texts = [file.read_text(errors="replace") for file in shared]
    texts += [sources.get(name, "") for name in reached]
    return set(re.findall(r"""hparams(?:\[|\.get\()['"](\w+)""", " ".join(texts)))


def _name_for(place: Path) -> str:
    """Make a dataset's name of the last part of its path."""
    name = re.sub(r"[^\w-]", "_", place.stem if is_manifest(place) else place.name)
    if re.match("[A-Za-z]", name) and name not in builtin_datasets():
        return name
    return f"own-{name}"


def declare_paths(datasets: Sequence[str]) -> list[str]:
    """Give the datasets' names. A path is declared as one's own, under its last part."""
    names = []
    for name in datasets:
        own = own_datasets()
        place = Path(os.path.abspath(os.path.expanduser(name)))
        is_known = name in builtin_datasets() or name in own
        if not is_known and (place.exists() or os.sep in name):
            name = _name_for(place)
            if own.get(name, place) != place:
                raise UserError(f"{own[name]} and {place} would both be {name}. Rename one.")
            image_folders.declare({name: place})
        names.append(name)
    return names
