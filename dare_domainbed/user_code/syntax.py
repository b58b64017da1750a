"""Python source as text that has no comments, docstrings, annotations or formatting.

`ast.dump` and `ast.unparse` give other text in other versions of Python, so neither is used.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores", "annotation", "returns"}


def _does_nothing(node: Any) -> bool:
    """Say whether a statement is a docstring, `...` or `pass`."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass)


def _pieces(string: ast.JoinedStr) -> list[Any]:
    """Give an f-string's parts with adjacent text joined, since versions split it differently."""
    pieces: list[Any] = [""]
    for part in string.values:
        if isinstance(part, ast.Constant):
            pieces[-1] += part.value
        else:
            pieces += [part, ""]
    return pieces


def normalized(node: Any) -> str:
    """Give a node, or a list of nodes, as text that depends only on what the code does."""
    if isinstance(node, list):
        items = [normalized(item) for item in node if not _does_nothing(item)]
        return f"[{', '.join(items)}]"
    if isinstance(node, ast.Constant):
        return f"Constant({node.value!a})"
    if isinstance(node, ast.JoinedStr):
        return f"JoinedStr({normalized(_pieces(node))})"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name, value in sorted(ast.iter_fields(node)):
        # A field that a later Python adds is empty in code that an earlier one can run.
        if name not in _IGNORED_FIELDS and value is not None and value != []:
            fields.append(f"{name}={normalized(value)}")
    return f"{type(node).__name__}({', '.join(fields)})"


def children(node: ast.AST) -> Iterator[ast.AST]:
    """Give a node's children, less its annotations."""
    for name, value in ast.iter_fields(node):
        if name in _IGNORED_FIELDS:
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield child


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Give these nodes and those inside them, but do not enter what has names of its own."""
    for node in nodes:
        yield node
        if not isinstance(node, Function | ast.ClassDef | Comprehension):
            yield from walk_scope(children(node))


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Give the names that these nodes assign, define or import in their own scope."""
    names = set()
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, Definition | ast.ExceptHandler | ast.MatchAs) and node.name:
            names.add(node.name)
    return names


def declared_global(function: ast.AST) -> set[str]:
    """Give the names in a function's `global` and `nonlocal` statements."""
    names = set()
    for node in walk_scope(children(function)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
    return names


def dotted_name(node: ast.AST) -> tuple[str, ...]:
    """Give the parts of `a.b.c`, or nothing for any other expression."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        start = dotted_name(node.value)
        return (*start, node.attr) if start else ()
    return ()


def _evaluated_outside(node: ast.AST) -> list[ast.AST]:
    """Give the parts of a function or a comprehension that cannot see its own names."""
    if isinstance(node, Comprehension):
        return [node.generators[0].iter]
    assert isinstance(node, Function)
    defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    return [*defaults, *getattr(node, "decorator_list", ())]


def names_read(nodes: Iterable[ast.AST]) -> set[tuple[str, ...]]:
    """Give the dotted names that these nodes take from the scope that they stand in."""
    names = set()
    for node in nodes:
        dotted = dotted_name(node)
        if dotted:
            if len(dotted) > 1 or not isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(dotted)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names |= {(node.target.id,), *names_read([node.value])}
        elif isinstance(node, Function | Comprehension):
            local = bound_names(children(node)) - declared_global(node)
            names.update(name for name in names_read(children(node)) if name[0] not in local)
            names |= names_read(_evaluated_outside(node))
        else:
            names |= names_read(children(node))
    return names
