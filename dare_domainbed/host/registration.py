"""Hands each of DomainBed's modules, once it has loaded, to its patches.

No patch imports DomainBed while it loads itself, so the order of imports never matters.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _dare_domainbed_hook import EXTENDED

from dare_domainbed.errors import UserError
from dare_domainbed.notices import warn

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
    """Give the folder of the `domainbed` package that one of its modules lies in."""
    file = Path(module.__file__)
    return file.parents[1] if file.name == "__init__.py" else file.parent


def wrapping(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in the place of `owner.name`. It is given the original first."""
    original = getattr(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install


def extend(module: Any) -> None:
    """Apply our patches to one of DomainBed's modules, once.

    Installed start-up files call this, so its name and place must stay.
    """
    name = module.__name__.removeprefix("domainbed.")
    # A reload keeps the module's attributes but makes a new spec, and must be extended again.
    if name not in EXTENDED or vars(module).get("_dare_extended") is module.__spec__:
        return
    # Python sets this only once we return, but a user's plugin may ask for it before.
    setattr(sys.modules["domainbed"], name, module)
    # Only `algorithms` has something to say in a foreign fork: why our names are missing.
    if name == "algorithms" or not foreign_layout(package_of(module)):
        patches = importlib.import_module(f"dare_domainbed.host.patches.{name}").PATCHES
        for patch, needed in patches.items():
            try:
                if all(hasattr(module, attribute) for attribute in needed.split()):
                    patch(module)
            except UserError as error:  # A bad variable costs only the names that it declares.
                warn(f"dare-domainbed could not extend {module.__name__}: {error}")
    module._dare_extended = module.__spec__
