"""Importing DomainBed. Only `host` may import this module."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.host.registration import extend


def load(name: str) -> Any:
    """Import `domainbed.<name>`, with the plugin registered in it."""
    checkout.require_upstream_layout()
    try:
        module = importlib.import_module(f"domainbed.{name}")
    except ImportError as error:
        where = checkout.root()
        raise UserError(f"The DomainBed in {where} cannot be imported: {error}") from error
    extend(module)
    return module


def as_on_disk(name: str) -> Any:
    """Run `domainbed.<name>` again from its file as it is now, apart and with no patches."""
    imported = load(name)
    module = ModuleType(imported.__name__)
    module.__file__ = imported.__file__
    module.__package__ = imported.__package__
    exec(compile(Path(imported.__file__).read_bytes(), imported.__file__, "exec"), vars(module))
    return module
