"""Finding the source of a function, a class or a call that is running."""

import ast
import dis
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from dare_domainbed.user_code.syntax import Function

_FILES_KEPT = 64
_READS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _compile(source: str | ast.Module) -> list[CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import has given them.
        return list(_code_objects(compile(source, "<source>", "exec", dont_inherit=True)))


def _operands(code: CodeType) -> tuple[object, ...]:
    """Give a function's names and constants, which do not depend on the code around it."""
    constants = [repr(value) for value in code.co_consts if not isinstance(value, CodeType)]
    return code.co_names, code.co_varnames, constants


def _lambdas_compiled_to(code: CodeType, lambdas: list[Function]) -> list[Function]:
    """Tell apart the lambdas of one line, by compiling each."""
    alike, same = [], []
    for node in lambdas:
        outer = f"def outer({', '.join(code.co_freevars)}): return {ast.unparse(node)}"
        for compiled in _compile(outer)[2:]:
            if _operands(compiled) == _operands(code):
                alike.append(node)
                if compiled.co_code == code.co_code:
                    same.append(node)
                break
    return same or alike or lambdas


class SourceFile:
    """A parsed file. One that cannot be read or parsed is empty."""

    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(text)
            self._compiled = _compile(self.tree)
        except (SyntaxError, ValueError):
            self.tree = ast.parse("")
            self._compiled = []
        self._parents: dict[ast.AST, ast.AST] = {}
        for parent in ast.walk(self.tree):
            for child in ast.iter_child_nodes(parent):
                self._parents[child] = parent

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Give the nodes around this one, from the inside out."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def function(self, code: CodeType) -> Function | None:
        """Find a function's source, unless the file has been edited since it was imported."""
        if code not in self._compiled:
            return None
        found = []
        for node in self._parents:
            if isinstance(node, Function) and getattr(node, "name", "<lambda>") == code.co_name:
                first_node = [*getattr(node, "decorator_list", ()), node][0]
                if first_node.lineno == code.co_firstlineno:
                    found.append(node)
        if len(found) > 1:
            found = _lambdas_compiled_to(code, found)
        if len(set(map(ast.dump, found))) != 1:
            return None
        return found[0]

    def classes(self, qualified_name: str) -> list[ast.ClassDef]:
        """Find the class statements that give a class this `__qualname__`."""
        found = []
        for node in self._parents:
            if not isinstance(node, ast.ClassDef):
                continue
            name = node.name
            for outer in self.ancestors(node):
                if isinstance(outer, ast.ClassDef):
                    name = f"{outer.name}.{name}"
                elif isinstance(outer, ast.FunctionDef):
                    name = f"{outer.name}.<locals>.{name}"
            if name == qualified_name:
                found.append(node)
        return found

    def calls_at(self, line: int) -> list[ast.Call]:
        calls = [node for node in self._parents if isinstance(node, ast.Call)]
        return [call for call in calls if call.lineno <= line <= (call.end_lineno or 0)]


_parsed = lru_cache(_FILES_KEPT)(SourceFile)


def source_file(path: str) -> SourceFile:
    """Read a file as it is now. A notebook's cells can be read in this way too."""
    linecache.checkcache(path)
    return _parsed("".join(linecache.getlines(path)))


def source_of_module(name: str) -> SourceFile:
    return source_file(getattr(sys.modules.get(name), "__file__", None) or "")


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return instructions(value)
    if isinstance(value, frozenset):  # Its order differs between processes.
        return ascii(sorted(map(ascii, value)))
    return ascii(value)


def instructions(code: CodeType) -> str:
    """Give what a function does, for one whose source is lost. It depends on Python's version."""
    steps = [ascii(inspect.getargs(code))]
    for step in dis.get_instructions(code):
        if step.opname != "NOP":
            steps.append(f"{step.opname} {_constant(step.argval)}")
    return "; ".join(steps)


def globals_read(code: CodeType) -> set[tuple[str, ...]]:
    """Give the global names that a function reads, for one whose source is lost."""
    names: set[tuple[str, ...]] = set()
    for inner in _code_objects(code):
        for step in dis.get_instructions(inner):
            if step.opname in _READS_A_GLOBAL:
                names.add((step.argval,))
    return names
