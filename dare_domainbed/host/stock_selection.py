"""DomainBed's own classes for model selection."""

from typing import Any

from dare_domainbed.host import modules


def method_named(name: str) -> Any:
    """Give a class of the checkout's `model_selection`."""
    return getattr(modules.load("model_selection"), name)


def query_class() -> Any:
    """Give the kind of list that those classes take their records in."""
    return modules.load("lib.query").Q
