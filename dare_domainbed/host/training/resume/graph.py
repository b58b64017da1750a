"""Everything that some objects lead to, as JSON and tensors; and back.

An object that the newly built algorithm has too is known by its path there, and is filled in place.
One that training made is made blank and filled. So a save holds no code, and can name none but
the classes that `Inventory` admits, whose constructors never run.
"""

import enum
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from dare_domainbed.files import json_digest
from dare_domainbed.host.training.resume import handlers
from dare_domainbed.host.training.resume.handlers import handler_of

_PLAIN = (type(None), bool, int, float, str)
_BASIC = (
    *(int, float, tuple, frozenset, list, set, dict, OrderedDict, defaultdict, Counter, deque),
    *(partial, types.SimpleNamespace, np.ndarray, torch.Size, torch.Tensor, torch.nn.Parameter),
)
_OF_TORCH = ("torch.nn", "torch.optim", "torch.distributions", "torch.return_types")
_GENERATORS = ("random:Random", "numpy.random", "torch._C:Generator")


class CannotSave(Exception):
    """Some state is out of reach. The message says which."""


@dataclass
class Snapshot:
    """It shares the live tensors' memory, so write it before training goes on."""

    graph: dict[str, Any]
    tensors: list[torch.Tensor]


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class _Reader:
    """Makes a snapshot of some roots. With no inventory, every object counts as known."""

    def __init__(self, roots: Mapping[str, Any], inventory: "Inventory | None") -> None:
        self.inventory = inventory
        self.found: list[tuple[Any, str]] = []
        self.classes: set[type] = set()
        self.numbers: dict[int, int] = {}
        self._tensors: list[torch.Tensor] = []
        named = {name: self._value(value, name) for name, value in roots.items()}
        nodes = []
        for thing, path in self.found:  # The list grows as it is read.
            nodes.append(self._node(thing, path))
        self.snapshot = Snapshot({"roots": named, "nodes": nodes}, self._tensors)

    def _class(self, cls: type, path: str) -> str:
        """Give a class's name, if a save can make its instances again."""
        self.classes.add(cls)
        if self.inventory and self.inventory.class_named(_name(cls)) is not cls:
            raise CannotSave(f"{path} is a {cls.__qualname__}, which a save cannot make again")
        return _name(cls)

    def _value(self, value: Any, path: str) -> Any:
        """Give an immutable value as JSON, and any other as the number of its node."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, enum.Enum):  # A copy would not equal the member.
            return ["member", self._class(type(value), path), value.name]
        for name, (cls, arguments, _) in handlers.VALUES.items():
            if isinstance(value, cls):
                return [name, *arguments(value)]
        if isinstance(value, tuple | frozenset):
            items = (self._value(item, f"{path}[{at}]") for at, item in enumerate(value))
            return ["tuple", self._class(type(value), path), *items]
        if isinstance(value, types.MethodType):
            return ["method", self._value(value.__func__, path), self._value(value.__self__, path)]
        if isinstance(value, type):
            return ["class", self._class(value, path)]
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.found)
            self.found.append((value, path))
        return ["node", self.numbers[id(value)]]

    def _content(self, thing: Any, content: tuple, path: str) -> list[Any]:
        """Give what a handler has read of an object, as JSON."""
        encoded = []
        for at, item in enumerate(content):
            place = f"{path}[{at}]"
            if not (isinstance(thing, dict) and isinstance(item, tuple)):
                encoded.append(self._value(item, place))
                continue
            key, value = item
            if type(key) is str:
                place = f"{path}.{key}"
            encoded.append(
                ["tuple", _name(tuple), self._value(key, place), self._value(value, place)]
            )
        return encoded

    def _node(self, thing: Any, path: str) -> dict[str, Any]:
        """Give all of a mutable object's state as JSON, and put its numbers among the tensors."""
        known = (self.inventory or self).numbers.get(id(thing))
        node: dict[str, Any] = {} if known is None else {"known": known}
        if known is not None and isinstance(thing, handlers.STATELESS):
            return node
        handler = handler_of(type(thing))
        what = f"{path} is a {type(thing).__qualname__}"
        if handler is None or (isinstance(thing, np.ndarray) and thing.dtype.kind in "OV"):
            raise CannotSave(f"{what}, whose state cannot be read")
        if isinstance(thing, torch.Tensor):
            if known is None and thing._backward_hooks:
                raise CannotSave(f"{what} that was given a hook in training")
            node["tensor"] = len(self._tensors)
            self._tensors.append(thing.detach())
        elif isinstance(thing, np.ndarray):
            node["array"] = len(self._tensors), thing.dtype.str, thing.shape
            self._tensors.append(torch.from_numpy(thing.flatten().view(np.uint8)))
        elif isinstance(thing, torch.Generator):
            node["device"] = str(thing.device)  # A GPU's has another kind of state.
        elif known is None and handler.blank is None:
            raise CannotSave(f"{what} that was made in training")
        if known is None or not self.inventory:
            node["class"] = self._class(type(thing), path)
        node["attributes"] = {}
        for name, value in handlers.read_attributes(thing).items():
            node["attributes"][name] = self._value(value, f"{path}.{name}")
        node["content"] = self._content(thing, handler.read(thing), path)
        return node


class Inventory:
    """The objects that `roots` lead to before any training, and the classes that a save may name.

    Those are theirs, any module's, and any from `packages`.
    """

    def __init__(self, roots: Mapping[str, Any], packages: Collection[str]) -> None:
        first = _Reader(roots, None)
        self._things = {number: thing for number, (thing, _) in enumerate(first.found)}
        self.numbers = {id(thing): number for number, thing in self._things.items()}
        self._classes = {_name(cls): cls for cls in (*_BASIC, *first.classes)}
        self._packages = tuple(f"{name}." for name in (*packages, *_OF_TORCH))
        places = [[path, _name(type(thing))] for thing, path in first.found]
        names = [sorted(node.get("attributes", ())) for node in first.snapshot.graph["nodes"]]
        self.layout = json_digest([sorted(roots), places, names])
        """A save fits only an inventory of the same layout."""

    def class_named(self, name: str) -> Any:
        """Give the class of this name, or None if a save may not name it."""
        if name in self._classes:
            return self._classes[name]
        module, _, inner = name.partition(":")
        cls: Any = sys.modules.get(module)
        for part in inner.split("."):
            cls = getattr(cls, part, None)
        if not isinstance(cls, type) or _name(cls) != name:
            return None
        admitted = f"{module}.".startswith(self._packages) or name.startswith(_GENERATORS)
        return cls if admitted or issubclass(cls, torch.nn.Module) else None

    def capture(self, roots: Mapping[str, Any]) -> Snapshot:
        """Give the state of all that these roots lead to now."""
        reader = _Reader(roots, self)
        # Let go of what training has dropped, such as the moments of an optimizer that it rebuilt.
        reached = {id(thing) for thing, _ in reader.found}
        for key in self.numbers.keys() - reached:
            if not isinstance(self._things[self.numbers[key]], types.FunctionType):
                del self._things[self.numbers.pop(key)]
        return reader.snapshot

    def _admitted(self, name: str, *bases: type) -> Any:
        cls = self.class_named(name)
        if cls is None or not issubclass(cls, bases or object):
            raise LookupError(f"the class {name} is not one that a save may name")
        return cls

    def _shell(self, node: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        """Give the object that a node stands for, with its numbers but not yet its references."""
        thing = self._things[node["known"]] if "known" in node else None
        if "array" in node:
            at, dtype, shape = node["array"]
            array = np.frombuffer(tensors[at].numpy(), dtype).reshape(shape)
            if thing is None or not thing.flags.writeable:
                return array
            thing[...] = array
        elif "tensor" in node:
            data = tensors[node["tensor"]]
            if thing is None:
                is_parameter = node["class"] == _name(torch.nn.Parameter)
                return torch.nn.Parameter(data, requires_grad=False) if is_parameter else data
            thing.data = data  # Unlike a copy, this keeps what memory the saved tensors shared.
        elif "known" not in node and "device" in node:
            return torch.Generator(node["device"])
        elif "known" not in node:
            cls = self._admitted(node["class"])
            return handler_of(cls).blank(cls)  # type: ignore[misc, union-attr]
        return thing

    def _decoded(self, value: Any, things: list[Any]) -> Any:
        """Give the value that `_Reader._value` wrote so. `things` has each node's object."""
        match value:
            case ["node", number]:
                return things[number]
            case ["class", name]:
                return self._admitted(name)
            case ["member", name, member]:
                return self._admitted(name, enum.Enum)[member]
            case ["tuple", name, *items]:
                cls = self._admitted(name, tuple, frozenset)
                return getattr(cls, "_make", cls)([self._decoded(i, things) for i in items])
            case ["method", *parts]:
                return types.MethodType(*(self._decoded(part, things) for part in parts))
            case [name, *arguments]:
                _, _, make = handlers.VALUES[name]
                return make(*arguments)
        return value

    def restore(self, snapshot: Snapshot) -> dict[str, Any]:
        """Give the roots, with every object as it was."""
        nodes = snapshot.graph["nodes"]
        things = [self._shell(node, snapshot.tensors) for node in nodes]
        containers, others = [], []
        for thing, node in zip(things, nodes, strict=True):
            if "content" not in node:
                continue
            handlers.write_attributes(thing, self._decoded_values(node["attributes"], things))
            handler: Any = handler_of(type(thing))
            if handler.is_container:
                containers.append((handler, thing, node["content"]))
            else:
                others.append((handler, thing, node["content"]))
        # Keys need their attributes to be hashed, and a generator's state is made of containers.
        for handler, thing, content in containers + others:
            handler.write(thing, *[self._decoded(item, things) for item in content])
        return self._decoded_values(snapshot.graph["roots"], things)

    def _decoded_values(self, named: Mapping[str, Any], things: list[Any]) -> dict[str, Any]:
        return {name: self._decoded(value, things) for name, value in named.items()}
