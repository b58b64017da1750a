"""A stand-in for a CUDA card. Its tensors live on the CPU, in storage that is marked as its own.

It runs the CPU's kernels, so it shows where tensors are, and nothing of what CUDA's kernels do.
"""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from dare_domainbed.patching import swapped

DEVICE = torch.device("cuda", 0)
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "linear", "conv2d"}
_CPU = torch.device("cpu")
_READS = {"item", "tolist", "nonzero", "equal", "cpu", "__bool__", "__float__", "__int__"}
_MOVES = {"to", "cpu", "cuda", "type_as", "as_tensor"}
_ACROSS_DEVICES = {*_MOVES, "copy_", "_has_compatible_shallow_copy_type"}
_DRAWS = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial")
_Generator = torch.Generator
# By address: a weak reference, which keeps that address from being used again, and the bytes.
# An attribute would not do, since some versions of torch lose a storage's.
_marked = {}
_MARKS_BETWEEN_SWEEPS = 32


def _is_marked(storage):
    return storage._cdata in _marked


def _is_there(tensor):
    return _is_marked(tensor.untyped_storage())


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


def _destination(name, args, kwargs):
    """Give the device that a call names, if any."""
    if name in ("cpu", "cuda"):
        return torch.device(name)
    named = args[1:] if name in ("to", "type_as") else args if name == "_parse_to" else ()
    for value in (kwargs.get("device"), *named):
        if isinstance(value, Tensor):
            return DEVICE if _is_there(value) else value.device
        if isinstance(value, str | torch.device):
            return torch.device(value)
    return None


def _cpu_for_cuda(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return _CPU if is_cuda else value


def _as_tf32(tensor):
    """Keep 10 bits of each fraction. Cutting errs more than a card's rounding does."""
    plain = tensor.detach()
    return tensor + ((plain.view(torch.int32) & -(2**13)).view(torch.float32) - plain)


class _CardGenerator(_Generator):
    device = DEVICE


class _EitherGenerator(type):
    def __call__(cls, device="cpu"):
        return _CardGenerator() if str(device).startswith("cuda") else _Generator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


def telling_programs(name, answer):
    """Have a function of `torch.cuda` give us and DomainBed `answer`, and libraries the truth."""
    real = getattr(torch.cuda, name)

    def function():
        caller = sys._getframe(1).f_globals["__name__"].partition(".")[0]
        return answer if caller in ("dare_domainbed", "domainbed", "__main__") else real()

    return swapped(torch.cuda, name, function)


class SecondDevice(TorchFunctionMode):
    """Refuses what a GPU refuses, and counts its products, the waits for it and, roughly, bytes.

    With `own_rounding`, its products differ from the CPU's in their last bits, and obey torch's
    two switches for TF32.
    """

    def __init__(self, *, float64=True, own_rounding=False):
        super().__init__()
        self.float64, self.own_rounding = float64, own_rounding
        self.products = self.waits = self.peak = self._marks = 0
        self.generator = _Generator()
        self.generator.seed()  # A card's generator starts at random too.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("__get__", "__set__"):
            return self._attribute(func, *args)
        tensors, asked = _tensors([*args, *kwargs.values()]), _destination(name, args, kwargs)
        if there := any(map(_is_there, tensors)):
            self._check(name, args, tensors)
        if asked is not None:
            there, args = asked.type == DEVICE.type, list(map(_cpu_for_cuda, args))
            kwargs = {key: _cpu_for_cuda(value) for key, value in kwargs.items()}
        if name == "_parse_to":  # It reads the arguments of a module's `to`.
            return asked, *func(*args, **kwargs)[1:]
        if name.startswith(_DRAWS):
            result = self._drawn(func, args, kwargs, there)
        elif there and name in PRODUCTS and self.own_rounding and not kwargs:
            result = self._product(name, func, args)
        else:
            result = args[0] if name == "cuda" else func(*args, **kwargs)
        if name in _MOVES and there != _is_there(result):
            result = result.clone()
        if there and name not in ("copy_", "__setitem__"):
            for tensor in _tensors([result]):
                if tensor.dtype == torch.float64 and not self.float64:
                    raise TypeError("The second device has no float64.")
                self._mark(tensor.untyped_storage())
        return result

    def _attribute(self, func, tensor, *value):
        name, there = getattr(func.__self__, "__name__", ""), _is_there(tensor)
        if there and name in ("device", "is_cuda", "is_cpu"):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[name]
        if name == "grad" and any(_is_there(one) != there for one in _tensors(value)):
            raise RuntimeError("A tensor and its gradient are on two devices.")
        result = func(tensor, *value)
        if there and isinstance(result, Tensor):  # Autograd makes gradients out of our sight.
            self._mark(result.untyped_storage())
        return result

    def _check(self, name, args, tensors):
        indexes = name in ("__getitem__", "__setitem__")
        self.products += name in PRODUCTS
        self.waits += name in _READS or (
            indexes and any(t.dtype == torch.bool for t in tensors[1:])
        )
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the second device cannot become a NumPy array.")
        if name in PRODUCTS and not tensors[0].is_floating_point():
            raise RuntimeError("The second device has no products of integers.")
        if name in _ACROSS_DEVICES:
            return
        if indexes and _is_there(args[0]):  # The indices may be on the CPU.
            tensors = _tensors(args[2:])
        # A number on the CPU may be an operand, unless it is joined to others or written to.
        strict = tensors if name in ("stack", "cat") else []
        if name.endswith("_") and not name.endswith("__"):
            strict = tensors[:1]
        if not all(map(_is_there, [*strict, *(t for t in tensors if t.dim())])):
            raise RuntimeError(f"{name} got tensors on two devices.")

    def _product(self, name, func, args):
        if args[0].dtype != torch.float32 or args[1].dtype != torch.float32:
            return func(*args)
        switch = torch.backends.cudnn if name == "conv2d" else torch.backends.cuda.matmul
        if switch.allow_tf32:
            args = [*map(_as_tf32, args[:2]), *args[2:]]
        return func(*(one.double() if isinstance(one, Tensor) else one for one in args)).float()

    def _drawn(self, func, args, kwargs, there):
        if own := kwargs.get("generator"):
            if isinstance(own, _CardGenerator) != there:
                raise RuntimeError("A generator and its result are on two devices.")
        elif there:
            with torch.random.fork_rng([]):
                torch.set_rng_state(self.generator.get_state())
                result = func(*args, **kwargs)
                self.generator.set_state(torch.get_rng_state())
            return result
        return func(*args, **kwargs)

    def _mark(self, storage):
        if not _is_marked(storage):
            _marked[storage._cdata] = StorageWeakRef(storage), storage.nbytes()
            self._marks += 1
            if not self._marks % _MARKS_BETWEEN_SWEEPS:
                for address in [key for key, (weak, _) in _marked.items() if weak.expired()]:
                    del _marked[address]
                self.peak = max(self.peak, sum(size for _, size in _marked.values()))
        return storage

    @contextmanager
    def as_cuda(self):
        """Enter, and also answer for `torch.cuda` and in `torch.save` and `torch.load`."""
        functions = {
            "get_rng_state": lambda device=0: self.generator.get_state(),
            "set_rng_state": lambda state, device=0: self.generator.set_state(state),
            "manual_seed": self.generator.manual_seed,
            "manual_seed_all": self.generator.manual_seed,
            "max_memory_allocated": lambda: self.peak,
            "reset_peak_memory_stats": lambda: setattr(self, "peak", 0),
            "set_device": lambda device: None,
            "synchronize": lambda: None,
        }
        answers = {"is_available": True, "is_initialized": True, "current_device": 0}
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*pin_memory")
            stack.enter_context(mock.patch.multiple(torch.cuda, **functions))
            for name, answer in answers.items():
                stack.enter_context(telling_programs(name, answer))
            stack.enter_context(swapped(torch, "Generator", _EitherGenerator("Generator", (), {})))
            places = list(torch.serialization._package_registry)
            stack.enter_context(swapped(torch.serialization, "_package_registry", places))
            torch.serialization.register_package(
                0,
                lambda storage: str(DEVICE) if _is_marked(storage) else None,
                lambda storage, place: self._mark(storage) if place.startswith("cuda") else None,
            )
            yield stack.enter_context(self)
