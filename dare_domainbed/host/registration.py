"""Hands each of DomainBed's modules, once it has loaded, to the code that extends it.

No companion imports DomainBed while it loads itself, so the order of imports never matters.
"""

import importlib
from pathlib import Path
from typing import Any

_COMPANIONS = {
    "domainbed.algorithms": "algorithms",
    "domainbed.command_launchers": "launcher",
    "domainbed.datasets": "datasets",
    "domainbed.hparams_registry": "hparams",
    "domainbed.networks": "networks",
}
_UPSTREAM_FILES = ("algorithms.py", "datasets.py", "model_selection.py", "scripts/train.py")


def foreign_layout(package: Path) -> str | None:
    """Say why this `domainbed` package cannot take the plugin, if its files show that."""
    for name in _UPSTREAM_FILES:
        if not (package / name).is_file():
            return unsupported(package, f"it has no {name}")
    return None


def unsupported(package: Path, reason: str) -> str:
    return (
        f"The DomainBed fork in {package.parent} does not keep upstream's interface ({reason}), "
        "so dare-domainbed stands aside. Run from a checkout of upstream DomainBed instead."
    )


def package_of(module: Any) -> Path:
    file = Path(module.__file__)
    return file.parents[1] if file.name == "__init__.py" else file.parent


def extend(module: Any) -> None:
    companion = _COMPANIONS.get(module.__name__)
    # A reload keeps the module's attributes but makes a new spec, and must be extended again.
    if companion is None or vars(module).get("_dare_extended") is module.__spec__:
        return
    # Only `algorithms` has something to say in a foreign fork: why our names are missing.
    if companion == "algorithms" or not foreign_layout(package_of(module)):
        importlib.import_module(f"dare_domainbed.host.{companion}").extend(module)
    module._dare_extended = module.__spec__
