"""Finding what an algorithm's `predict` reads, its training changes, and no checkpoint holds.

A checkpoint has only parameters and buffers. A step counter in a plain attribute is lost, and it
may be what switches `predict` to a weight average. Such attributes are found in the source.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

# These packages' modules keep all that they learn in parameters and buffers.
_LIBRARIES = ("builtins", "torch", "torchvision", "timm", "transformers")
# Methods that change a container. Those that change a tensor end in an underscore.
_CHANGING_METHODS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")


@dataclass(frozen=True)
class Attribute:
    """An attribute of an algorithm, or of a module inside it."""

    module: str
    """The module's path, which is empty for the algorithm itself."""
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name

    def get(self, algorithm: nn.Module) -> Any:
        return getattr(algorithm.get_submodule(self.module), self.name, None)

    def set(self, algorithm: nn.Module, value: Any) -> None:
        setattr(algorithm.get_submodule(self.module), self.name, value)

    def is_saved(self, algorithm: nn.Module) -> bool:
        """Say whether a state dict holds it: as a module, a parameter or a persistent buffer."""
        module = algorithm.get_submodule(self.module)
        if isinstance(self.get(algorithm), nn.Module):
            return True
        return self.name in module.state_dict()


def _own_classes(module: nn.Module) -> list[type]:
    classes = type(module).__mro__
    return [cls for cls in classes if cls.__module__.partition(".")[0] not in _LIBRARIES]


def _syntax_of(member: Any) -> ast.AST | None:
    """Parse a method or a property. Give None for anything else, or where there is no source."""
    function = member.fget if isinstance(member, property) else member
    if not inspect.isfunction(function):
        return None
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None


def _nodes_reached(classes: Sequence[type], methods: Sequence[str]) -> Iterator[ast.AST]:
    """Yield the syntax of these methods, and of every method of `classes` that they name."""
    waiting = list(methods)
    seen = {*methods, "__init__"}
    while waiting:
        method = waiting.pop()
        for cls in classes:
            syntax = _syntax_of(vars(cls).get(method))
            if syntax is None:
                continue
            for node in ast.walk(syntax):
                yield node
                if isinstance(node, ast.Attribute) and node.attr not in seen:
                    seen.add(node.attr)
                    waiting.append(node.attr)


def _name_read(node: ast.AST) -> str | None:
    """Give NAME for `self.NAME` and for `getattr(self, "NAME")`."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Load()):
            return name
        case ast.Call(
            func=ast.Name(id="getattr" | "hasattr"),
            args=[ast.Name(id="self"), ast.Constant(value=str(name)), *_],
        ):
            return name
    return None


def _name_changed(node: ast.AST) -> str | None:
    """Give NAME where `x.NAME` or one of its items is assigned, or changed in place."""
    match node:
        case ast.Attribute(attr=name, ctx=ast.Store()):
            return name
        case ast.Subscript(value=ast.Attribute(attr=name), ctx=ast.Store()):
            return name
        case ast.Call(func=ast.Attribute(value=ast.Attribute(attr=name), attr=method)):
            if method in _CHANGING_METHODS or method.endswith("_"):
                return name
    return None


def read_by_predict(algorithm: nn.Module) -> list[Attribute]:
    """Give the attributes that `predict` reads, and those that its modules' `forward` read."""
    found = []
    for path, module in algorithm.named_modules():
        entry = "forward" if path else "predict"
        nodes = _nodes_reached(_own_classes(module), [entry])
        names = set(filter(None, map(_name_read, nodes)))
        found += [Attribute(path, name) for name in sorted(names)]
    return found


def unsaved_state(algorithm: nn.Module) -> list[Attribute]:
    """Give the attributes that `predict` reads, that training changes, and that are not saved."""
    classes: dict[type, None] = {}
    for module in algorithm.modules():
        classes.update(dict.fromkeys(_own_classes(module)))
    changed = set(map(_name_changed, _nodes_reached(list(classes), ["update", "forward"])))
    changed.discard("training")  # The job's evaluation sets it, and so do we.
    changed.discard("hparams")  # The checkpoint holds them as they were at its step.
    found = []
    for attribute in read_by_predict(algorithm):
        if attribute.name in changed and not attribute.is_saved(algorithm):
            found.append(attribute)
    return found
