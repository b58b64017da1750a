"""Importing DomainBed. Only `host` may import this module."""

import importlib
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
