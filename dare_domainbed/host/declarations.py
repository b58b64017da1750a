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

from dare_domainbed import plugins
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


@plugins.cached_in_call
def _source(name: str) -> bytes:
    """Read a file of the checkout's. A fork may be edited between two calls."""
    checkout.require_upstream_layout()
    return (checkout.root() / "domainbed" / name).read_bytes()


def _constants(body: list[ast.stmt]) -> dict[str, Any]:
    """Give the names that these statements set to literal values."""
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


def _declared_by(node: ast.ClassDef, earlier: dict[str, Declared]) -> Declared:
    """Read a dataset's class, given those that it may inherit from."""
    bases = [base.id for base in node.bases if isinstance(base, ast.Name)]
    known_bases = [earlier[base] for base in bases if base in earlier]
    inherited = known_bases[0] if known_bases else Declared()
    constants = _constants(node.body)
    names = constants.get("ENVIRONMENTS") or inherited.environments
    is_folder = "MultipleEnvironmentImageFolder" in bases
    return Declared(
        environments=tuple(map(str, names)) if names else None,
        folder=_image_folder(node) if is_folder else inherited.folder,
        needs_data="Debug" not in node.name,
        n_steps=constants.get("N_STEPS", inherited.n_steps),
        checkpoint_freq=constants.get("CHECKPOINT_FREQ", inherited.checkpoint_freq),
    )


@cache
def _datasets_in(source: bytes) -> dict[str, Declared]:
    body = ast.parse(source).body
    classes: dict[str, Declared] = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            classes[node.name] = _declared_by(node, classes)
    ours = Declared(digits.DOMAIN_NAMES, None, False, digits.N_STEPS, digits.CHECKPOINT_FREQ)
    datasets = {"DebugDigits": ours}
    for name in _constants(body).get("DATASETS", classes):
        datasets[name] = classes.get(name, Declared())
    return datasets


def builtin_datasets() -> dict[str, Declared]:
    """Give the checkout's datasets by name, and DebugDigits."""
    return _datasets_in(_source("datasets.py"))


def _schedule(dataset: str) -> Declared:
    """Give the declaration that has a dataset's steps. A user's own dataset has PACS's."""
    name = "PACS" if dataset in image_folders.declared() else dataset
    return builtin_datasets().get(name, Declared())


def default_steps(dataset: str) -> int | None:
    return _schedule(dataset).n_steps


def default_checkpoint_freq(dataset: str) -> int | None:
    return _schedule(dataset).checkpoint_freq


@cache
def _algorithms_in(source: bytes) -> list[str]:
    body = ast.parse(source).body
    classes = [node.name for node in body if isinstance(node, ast.ClassDef)]
    names = list(_constants(body).get("ALGORITHMS", classes))
    # A fork may add to the list afterwards: with append, extend, insert or +=.
    for node in body:
        is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef)
        if is_definition or "ALGORITHMS" not in ast.unparse(node):
            continue
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and part.value in classes:
                names.append(part.value)
    return list(dict.fromkeys(names))


def algorithms_source() -> bytes:
    """Give the checkout's algorithms.py, as it was when the running call or job first asked."""
    return _source("algorithms.py")


def builtin_algorithms() -> list[str]:
    """Give the names of the checkout's algorithms."""
    return _algorithms_in(_source("algorithms.py"))


def own_datasets() -> dict[str, Path]:
    """Give the user's datasets by name. A name that the checkout has is refused."""
    own = image_folders.declared()
    taken = sorted(own.keys() & builtin_datasets().keys())
    if taken:
        raise UserError(
            f"DomainBed already has a dataset named {taken[0]}. Give yours another name."
        )
    return own


def image_folder(dataset: str, data_dir: Path | None) -> Path | None:
    """Give the dataset's domain/class/image folder, if it has one."""
    if dataset in own_datasets():
        return own_datasets()[dataset]
    folder = builtin_datasets().get(dataset, Declared()).folder
    return data_dir / folder if folder and data_dir else None


def environments(dataset: str) -> tuple[str, ...] | None:
    """Give the names of a dataset's domains, if they can be told without building it."""
    folder = own_datasets().get(dataset)
    if folder and folder.exists():
        return tuple(domains_of(folder))
    return builtin_datasets().get(dataset, Declared()).environments


def n_environments(dataset: str) -> int:
    folder = own_datasets().get(dataset)
    if folder:
        return len(domains_of(folder))
    return len(environments(dataset) or ()) or modules.load("datasets").num_environments(dataset)


@cache
def _definitions_in(source: bytes) -> dict[str, str]:
    """Give the text of each class and function, by its name."""
    definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            definitions[node.name] = ast.unparse(node)
    return definitions


@plugins.cached_in_call
def hparams_read(algorithm: str) -> set[str]:
    """Give the hparams that a job of this algorithm reads. Some are not in the registry."""
    definitions = _definitions_in(_source("algorithms.py"))
    reached = [algorithm]
    for name in reached:  # The list grows as it is read.
        words = set(re.findall(r"\w+", definitions.get(name, "")))
        reached += (words & definitions.keys()) - set(reached)
    texts = [definitions.get(name, "") for name in reached]
    for file in ("networks.py", "datasets.py", "scripts/train.py"):  # Every job runs these.
        texts.append(_source(file).decode(errors="replace"))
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
