"""What a name in the user's code stands for, and which statements gave it that value."""

import ast
import inspect
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import resolve_name
from types import FunctionType
from typing import Any

from dare_domainbed.user_code import syntax
from dare_domainbed.user_code.modules import is_the_users, package_of
from dare_domainbed.user_code.source import SourceFile, source_file, source_of_module

# The value of a name that was deleted, or was local to a function that has returned.
UNKNOWN: Any = object()


def _changed_in_place(statement: ast.stmt) -> set[str]:
    """Give the names that a statement changes, as `x[key] = 1` and `x.update(y)` do."""
    names = set()
    for node in syntax.walk_scope([statement]):
        match node:
            case (
                ast.Subscript(value=target, ctx=ast.Store())
                | ast.Attribute(value=target, ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)))
            ):
                while isinstance(target, ast.Subscript | ast.Attribute):
                    target = target.value
                if isinstance(target, ast.Name):
                    names.add(target.id)
            case ast.FunctionDef():
                names |= syntax.declared_global(node)
    return names


@dataclass(frozen=True, eq=False)
class Scope:
    """The body of a module, a class or a function, with the values that its names have now."""

    body: Sequence[ast.AST]
    values: Mapping[str, Any]
    outer: "Scope | None" = None

    @cached_property
    def _statements(self) -> dict[str, list[ast.AST]]:
        found: dict[str, list[ast.AST]] = {}
        for statement in self.body:
            names = syntax.bound_names([statement])
            if isinstance(statement, ast.stmt) and not self.outer:
                names |= _changed_in_place(statement)
            for name in names:
                found.setdefault(name, []).append(statement)
        return found

    @property
    def module(self) -> "Scope":
        return self.outer.module if self.outer else self

    def statements_of(self, name: str) -> list[ast.AST]:
        return self._statements.get(name, [])

    def find(self, name: str) -> "Variable | None":
        """Look a name up as Python does. A built-in one gives None."""
        if name in self.values or name in self._statements:
            return Variable(self, name)
        return self.outer.find(name) if self.outer else None


@dataclass(frozen=True)
class Variable:
    """One name in one scope."""

    scope: Scope
    name: str

    @property
    def value(self) -> Any:
        return self.scope.values.get(self.name, UNKNOWN)

    @property
    def statements(self) -> list[ast.AST]:
        """Those that assign it or change it."""
        return self.scope.statements_of(self.name)


class Scopes:
    """Finds the scopes of the user's code. Of installed libraries, only `packages` count so."""

    def __init__(self, packages: Collection[str] = ()) -> None:
        self._packages = set(packages)
        self._modules: dict[int, Scope] = {}

    def follows(self, module: str | None) -> bool:
        """Say whether a module's code is the user's. So is code that was typed or executed."""
        if module is None or module == "__main__":
            return True
        return package_of(module) in self._packages or is_the_users(module)

    def is_own_function(self, value: Any) -> bool:
        return inspect.isfunction(value) and self.follows(value.__globals__.get("__name__"))

    def is_own_class(self, value: Any) -> bool:
        if not inspect.isclass(value):
            return False
        if self.follows(value.__module__):
            return True
        # `type(name, bases, members)` takes its module from a metaclass, and `exec` gives none.
        if value.__module__ in ("abc", "builtins"):
            return getattr(sys.modules[value.__module__], value.__name__, None) is not value and (
                any(map(self.is_own_function, vars(value).values()))
                or any(map(self.is_own_class, value.__bases__))
            )
        return False

    def is_own_module(self, value: Any) -> bool:
        return inspect.ismodule(value) and self.follows(value.__name__)

    def of_module(self, values: Mapping[str, Any]) -> Scope:
        """Give the scope of the module that has these globals."""
        if id(values) not in self._modules:
            source = source_file(values.get("__file__") or "")
            self._modules[id(values)] = Scope(source.tree.body, values)
        return self._modules[id(values)]

    def around(
        self, node: ast.AST, source: SourceFile, module: Scope, local_values: Mapping[str, Any]
    ) -> Scope:
        """Give the scope that a node stands in: the functions around it, and then its module."""
        body: list[ast.AST] = []
        for outer in source.ancestors(node):
            if isinstance(outer, syntax.Function | syntax.Comprehension):
                body += syntax.children(outer)
        return Scope(body, local_values, module) if body or local_values else module

    def of_function(self, function: FunctionType) -> tuple[syntax.Function | None, Scope]:
        """Give a function's source, if it can be found, and the scope that it stands in."""
        closure = {}
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # A cell may be empty.
                closure[name] = cell.cell_contents
        module = self.of_module(function.__globals__)
        source = source_file(function.__code__.co_filename)
        node = source.function(function.__code__)
        if node is None:
            return None, Scope([], closure, module)
        return node, self.around(node, source, module, closure)

    def of_class(self, cls: type) -> tuple[list[ast.ClassDef], Scope]:
        """Give a class's source, if it can be found, and the scope of its attributes."""
        module = self.of_module(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        source = source_of_module(cls.__module__)
        nodes = source.classes(cls.__qualname__)
        if not nodes:
            return [], Scope([], vars(cls), module)
        body = [statement for node in nodes for statement in node.body]
        for statement in module.statements_of(cls.__name__):
            match statement:  # `Class.name = value`, further down, counts as a line of the class.
                case ast.Assign(targets=[ast.Attribute(value=ast.Name(), attr=name)], value=value):
                    body.append(ast.Assign([ast.Name(name, ast.Store())], value))
        return nodes, Scope(body, vars(cls), self.around(nodes[0], source, module, {}))

    def _imported_from(self, variable: Variable) -> Variable | None:
        """If a name is only imported from another module of the user's, give it there."""
        package = variable.scope.module.values.get("__package__")
        statements = variable.statements or variable.scope.statements_of("*")
        if len(variable.statements) > 1:
            return None
        for statement in statements:
            if not isinstance(statement, ast.ImportFrom):
                continue
            written = "." * statement.level + (statement.module or "")
            module = sys.modules.get(resolve_name(written, package))
            if not self.is_own_module(module):
                continue
            for alias in statement.names:
                if alias.name == "*" or (alias.asname or alias.name) == variable.name:
                    name = variable.name if alias.name == "*" else alias.name
                    if vars(module).get(name, UNKNOWN) is variable.value:
                        return Variable(self.of_module(vars(module)), name)
        return None

    def resolve(self, scope: Scope, dotted: Sequence[str]) -> Variable | None:
        """Follow a dotted name through the user's modules, to where its value was made."""
        variable = scope.find(dotted[0])
        if variable is None:
            return None
        for attribute in dotted[1:]:
            if not self.is_own_module(variable.value) or attribute not in vars(variable.value):
                break
            variable = Variable(self.of_module(vars(variable.value)), attribute)
        visited = set()
        while variable not in visited:
            visited.add(variable)
            variable = self._imported_from(variable) or variable
        return variable

    def variables_read(self, scope: Scope, nodes: Sequence[ast.AST]) -> dict[str, Variable]:
        """Give the variables that these nodes read, each by the name that they write for it."""
        found = {}
        for dotted in sorted(syntax.names_read(nodes)):
            variable = self.resolve(scope, dotted)
            if variable:
                found[".".join(dotted)] = variable
        return found
