"""For each class whose whole state is within reach, how to read it and write it back."""

import logging
import random
import re
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

# They hold nothing that training changes, so the newly built algorithm's own serve.
STATELESS = (
    *(type, types.ModuleType, types.BuiltinFunctionType, logging.Logger, weakref.ref),
    *(re.Pattern, np.ufunc, torch.layout, torch.memory_format),
)
_HEAP_TYPE = 1 << 9  # CPython's flag for a class that was made at run time.


def _scalar(dtype: str, digits: str) -> Any:
    return np.frombuffer(bytes.fromhex(digits), dtype)[0]


def _torch_dtype(name: str) -> torch.dtype:
    for value in vars(torch).values():
        if isinstance(value, torch.dtype) and str(value) == name:
            return value
    raise KeyError(name)


# For each name: the class, the plain arguments of one of its values, and what makes it from those.
VALUES: dict[str, tuple[type, Callable[[Any], tuple], Callable[..., Any]]] = {
    "scalar": (np.generic, lambda x: (x.dtype.str, x.tobytes().hex()), _scalar),
    "bytes": (bytes, lambda x: (x.hex(),), bytes.fromhex),
    "complex": (complex, lambda x: (x.real, x.imag), complex),
    "range": (range, lambda x: (x.start, x.stop, x.step), range),
    "path": (Path, lambda x: (str(x),), Path),
    "device": (torch.device, lambda x: (str(x),), torch.device),
    "torch dtype": (torch.dtype, lambda x: (str(x),), _torch_dtype),
    "numpy dtype": (np.dtype, lambda x: (x.str,), np.dtype),
}


@dataclass(frozen=True)
class Handler:
    """How to read and write what an object holds besides its attributes."""

    read: Callable[[Any], tuple] = lambda thing: ()
    write: Callable[..., Any] = lambda thing: None
    blank: Callable[[Any], Any] | None = None
    """Makes an empty one of a class, and runs none of that class's own code."""
    is_container: bool = False


def _write_dict(base: Any, thing: Any, *items: tuple[Any, Any]) -> None:
    base.clear(thing)
    for key, value in items:
        base.__setitem__(thing, key, value)


def _write_defaultdict(thing: Any, factory: Any, *items: tuple[Any, Any]) -> None:
    thing.default_factory = factory
    _write_dict(dict, thing, *items)


def _write_cell(cell: Any, *content: Any) -> None:
    if content:
        [cell.cell_contents] = content


def _read_cell(cell: Any) -> tuple:
    return () if cell == types.CellType() else (cell.cell_contents,)


def _write_tensor(tensor: torch.Tensor, needs_gradient: bool, gradient: Any) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(needs_gradient).grad = gradient


def _dict_handler(base: Any) -> Handler:
    return Handler(lambda d: tuple(base.items(d)), partial(_write_dict, base), base.__new__, True)


def _flat_handler(base: Any) -> Handler:
    return Handler(tuple, lambda thing, *items: base.__init__(thing, items), base.__new__, True)


# A gradient counts, since an algorithm may add to it over several steps.
_TENSOR = Handler(
    lambda t: (t.requires_grad, t.grad) if t.is_leaf else (False, None), _write_tensor
)
_HANDLERS: dict[type, Handler] = {
    object: Handler(blank=object.__new__),
    types.SimpleNamespace: Handler(blank=types.SimpleNamespace.__new__),
    list: _flat_handler(list),
    set: _flat_handler(set),
    dict: _dict_handler(dict),
    OrderedDict: _dict_handler(OrderedDict),
    defaultdict: Handler(
        lambda d: (d.default_factory, *d.items()), _write_defaultdict, defaultdict.__new__, True
    ),
    deque: Handler(lambda d: (tuple(d), d.maxlen), deque.__init__, deque.__new__, True),
    partial: Handler(
        lambda p: (p.func, p.args, p.keywords),
        lambda p, *state: p.__setstate__((*state, vars(p))),
        lambda cls: partial.__new__(cls, int),
    ),
    types.FunctionType: Handler(
        lambda f: (f.__closure__, f.__defaults__, f.__kwdefaults__), lambda f, *inner: None
    ),
    types.CellType: Handler(_read_cell, _write_cell),
    random.Random: Handler(
        lambda r: (r.getstate(),), random.Random.setstate, lambda _: random.Random()
    ),
    np.random.RandomState: Handler(
        lambda r: (r.get_state(legacy=False),),
        np.random.RandomState.set_state,
        lambda _: np.random.RandomState(),
    ),
    np.random.Generator: Handler(
        lambda r: (r.bit_generator.state,),
        lambda r, state: setattr(r.bit_generator, "state", state),
        lambda _: np.random.default_rng(),
    ),
    torch.Generator: Handler(
        lambda r: (r.get_state(),), torch.Generator.set_state, lambda _: torch.Generator()
    ),
}
_EXACTLY = {torch.Tensor: _TENSOR, torch.nn.Parameter: _TENSOR, np.ndarray: Handler()}


def _is_written_in_python(cls: type) -> bool:
    """Say whether attributes show all of an instance's state. A file's or a generator's do not."""
    compiled = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    is_heap_type = cls.__flags__ & _HEAP_TYPE
    return bool(is_heap_type) and not compiled


def handler_of(cls: type) -> Handler | None:
    """Give the handler of the nearest base that has one, unless a compiled base comes before it."""
    if cls in _EXACTLY:
        return _EXACTLY[cls]
    for base in cls.__mro__:
        if base in _HANDLERS or not _is_written_in_python(base):
            return _HANDLERS.get(base)
    return None


def _slots(cls: type) -> dict[str, Any]:
    """Give the descriptor of each attribute that the class or a base keeps in `__slots__`."""
    slots = {}
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType):
                slots[name] = member
    return slots


def _is_left_out(thing: Any, name: str, value: Any) -> bool:
    # A scheduler wraps its optimizer's `step`, only to warn of calls in the wrong order.
    wrapper = isinstance(value, types.FunctionType) and hasattr(value, "_wrapped_by_lr_sched")
    return wrapper or name in getattr(type(thing), "derived_state", ())


def read_attributes(thing: Any) -> dict[str, Any]:
    """Give those of an object's attributes that a save holds."""
    found = dict(getattr(thing, "__dict__", {}))
    for name in _slots(type(thing)):
        if hasattr(thing, name):
            found[name] = getattr(thing, name)
    return {name: value for name, value in found.items() if not _is_left_out(thing, name, value)}


def write_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    """Give an object just these attributes, without running any `__setattr__` of its own."""
    slots = _slots(type(thing))
    for name in read_attributes(thing).keys() - attributes.keys():
        if name in slots:
            slots[name].__delete__(thing)
        else:
            del vars(thing)[name]
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(thing, value)
        else:
            vars(thing)[name] = value
