"""DomainBed's training script, as the patches that it calls can reach it."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from dare_domainbed.host import checkout
from dare_domainbed.store.job import Job


def variables() -> Mapping[str, Any]:
    """Give the script's globals, which are all that it has; or none, if it is not our caller."""
    frame: FrameType | None = sys._getframe()
    while frame and Path(frame.f_code.co_filename).parts[-2:] != ("scripts", "train.py"):
        frame = frame.f_back
    return frame.f_globals if frame else {}


def job() -> Job | None:
    """Give the job that the script is running, if it is our caller."""
    return Job.of_args(getattr(variables().get("args"), "__dict__", None))


def parent_of(algorithm: str) -> str:
    """Give the algorithm that trains the running job, if that is a variant of this name."""
    running = job()
    return running.parent if running and running.algorithm == algorithm else algorithm


def note_in_records(name: str, value: object) -> None:
    """Set an argument of the job, which the script writes into every record."""
    args = variables().get("args")
    if args:
        setattr(args, name, msgspec.to_builtins(value))


_LOOP = "range(start_step, n_steps)"
EVALUATED = ("eval_loader_names", "eval_loaders", "eval_weights")
_READ = ("args", "hparams", "device", "algorithm", "in_splits", "train_loaders", "checkpoint_freq")
# Upstream's loop assigns these, but nothing in them outlasts a checkpoint.
_SPENT = {"start_step", "algorithm_dict", "checkpoint_vals", "last_results_keys"}
_OWN_SCOPE = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.FunctionDef)


def _nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Give these nodes and those inside them, less any that has variables of its own."""
    for node in nodes:
        if not isinstance(node, _OWN_SCOPE):
            yield node
            yield from _nodes(ast.iter_child_nodes(node))


def _assigned(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None


def _changed(node: ast.AST) -> str | None:
    """Give the variable that a node assigns, or may change in place."""
    match node:
        case (
            ast.Call(func=ast.Attribute(value=inner))
            | ast.Subscript(value=inner, ctx=ast.Store())
            | ast.Attribute(value=inner, ctx=ast.Store())
        ):
            while isinstance(inner, ast.Subscript | ast.Attribute):
                inner = inner.value
            return inner.id if isinstance(inner, ast.Name) else None
    return _assigned(node)


@cache
def _variables_around_the_loop(source: bytes) -> tuple[set[str], set[str]]:
    """Give the variables that are set before the loop, and those that it may change."""
    before: set[str] = set()
    for node in _nodes(ast.parse(source).body):
        if isinstance(node, ast.For) and ast.unparse(node.iter) == _LOOP:
            return before, set(filter(None, map(_changed, _nodes(node.body))))
        name = _assigned(node)
        if name:
            before.add(name)
    return set(), set()


def _source() -> bytes:
    return (checkout.root() / "domainbed" / "scripts" / "train.py").read_bytes()


def fault() -> str | None:
    """Say why we cannot step into this checkout's loop."""
    set_before_the_loop, _ = _variables_around_the_loop(_source())
    if not set_before_the_loop:
        return f"its train.py has no top-level loop over {_LOOP}"
    missing = [name for name in (*_READ, *EVALUATED) if name not in set_before_the_loop]
    return f"its train.py has no {missing[0]}" if missing else None


def singles_out(algorithm: str) -> bool:
    """Say whether the script compares anything with an algorithm's name, as a fork's may."""
    for node in ast.walk(ast.parse(_source())):
        if not isinstance(node, ast.Compare | ast.MatchValue):
            continue
        for part in ast.walk(node):
            if isinstance(part, ast.Constant) and part.value == algorithm:
                return True
    return False


def carried_variables() -> set[str]:
    """Give what the loop hands from step to step. A fork may keep its best score so, say."""
    before, changed = _variables_around_the_loop(_source())
    return (before & changed) - _SPENT
