"""A text that stands for all that the user wrote behind a head or an algorithm.

It changes when the code or a value that the code reads changes. It does not depend on comments,
docstrings, annotations, formatting, the names and places of files, the machine or Python's version.
Installed libraries appear in it by name alone.
"""

import argparse
import ast
import enum
import hashlib
import inspect
import io
import logging
import os
import re
import sys
import types
from collections import deque
from collections.abc import Collection, Mapping, Sequence, Set
from functools import cached_property, partial, partialmethod
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from dare_domainbed.user_code import source, syntax
from dare_domainbed.user_code.arguments import Argument
from dare_domainbed.user_code.machine import Analysis, is_imported_from_the_machine
from dare_domainbed.user_code.modules import files_behind, files_imported, import_statements
from dare_domainbed.user_code.scopes import UNKNOWN, Scope, Scopes, Variable

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# Their text depends on the process or on Python's version, and they decide no result.
_NO_SETTINGS = (logging.Logger, io.IOBase, types.GenericAlias, types.UnionType)
_ADDRESS = re.compile(r" at 0x\w+")


def _hash(content: str | bytes) -> str:
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()


def _hash_of_file(file: str) -> str:
    if file.endswith(".py"):
        return _hash(syntax.normalized(source.source_file(file).tree))
    return _hash(Path(file).read_bytes())


def _functions_inside(value: Any) -> list[Any]:
    """Give what a method, a property or a library's decorator wraps."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", {}):
        return [value.__wrapped__]
    return []


def _as_array(value: Any) -> Any:
    """Give a tensor or a table as a NumPy array. Any other value is given back."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    return value.toarray() if hasattr(value, "toarray") else value


class CodeDescription:
    """Describes some arguments and all of the user's that they lead to.

    Of installed libraries, only the code of `packages` is followed.
    """

    def __init__(self, arguments: Sequence[Argument], packages: Collection[str] = ()) -> None:
        self._scopes = Scopes(packages)
        self._analysis = Analysis(self._scopes)
        self._of_variables: dict[Variable, str] = {}
        self._of_definitions: dict[Any, str] = {}
        self._open: list[
            int
        ] = []  # The values that are being described, which may contain themselves.
        self._met_opaque = False
        self._waiting: deque[tuple[str, Variable]] = deque()
        self.strings: set[str] = set()
        """The strings in the code and its constants, among which are the hparams that it reads."""
        lines = []
        for argument in arguments:
            if argument.expression and argument.scope:
                lines.append(self._computed(argument.value, argument.scope, [argument.expression]))
            else:
                lines.append(self._value(argument.value))
        self.text = "\n".join([*lines, *self._globals()])

    def _globals(self) -> list[str]:
        """Describe each global that the code reads, and then those that these lead to."""
        lines = set()
        while self._waiting:
            label, variable = self._waiting.popleft()
            lines.add(f"{label} = {self._variable(variable)}")
        return sorted(lines)

    def _variable(self, variable: Variable) -> str:
        if variable.name in ("__file__", "__name__", "__package__", "__doc__"):
            return variable.name
        if is_imported_from_the_machine(variable):
            return syntax.normalized(variable.statements)
        if variable not in self._of_variables:
            self._of_variables[variable] = variable.name  # Its own statements may read it.
            if self._analysis.is_computed(variable):
                text = self._computed(variable.value, variable.scope, variable.statements)
            else:
                text = self._value(variable.value)
            self._of_variables[variable] = _hash(text)
        return self._of_variables[variable]

    def _computed(self, value: Any, scope: Scope, nodes: Sequence[ast.AST]) -> str:
        """Describe a value that `nodes` made. What comes from the machine counts as its code."""
        inputs = self._analysis.of_code(scope, nodes)
        if inputs.machine:
            fields = self._fields(value) or {}
            entries = self._analysis.machine_entries(scope, nodes)
            entries = [entry for entry in entries if entry.key in fields]
            rest = self._analysis.of_code(scope, nodes, [entry.expression for entry in entries])
            if entries and not rest.count_by_expression:
                replaced: dict[Any, list[str]] = {}
                for entry in entries:
                    text = self._expression(entry.scope, [entry.expression])
                    replaced.setdefault(entry.key, []).append(text)
                return self._object(value, {**fields, **replaced})
            if inputs.count_by_expression:
                return self._expression(scope, nodes)
        met_opaque_before, self._met_opaque = self._met_opaque, False
        text = self._value(value)
        if self._met_opaque:  # Only the code shows how it was made: a generator's seed, say.
            text += self._code(scope, nodes)
        self._met_opaque = met_opaque_before
        return text

    def _expression(self, scope: Scope, nodes: Sequence[ast.AST]) -> str:
        """Describe code that stands for its value, with all else that goes into that value."""
        parts = [self._code(scope, nodes)]
        for name in sorted(self._analysis.of_code(scope, nodes).settings):
            parts.append(f"{name}={os.environ.get(name)!a}")
        for variable in self._scopes.variables_read(scope, nodes).values():
            # It may have had another value when the expression read it.
            if len(variable.statements) > 1 and self._analysis.is_computed(variable):
                parts.append(syntax.normalized(variable.statements))
        return " ".join(parts)

    def _code(self, scope: Scope, nodes: Sequence[ast.AST]) -> str:
        """Describe some source, with the variables that it reads and the files that it imports."""
        text = _hash(syntax.normalized(list(nodes)))
        imports = []
        for node in nodes:
            imports += import_statements(node)
            for inner in ast.walk(node):
                if isinstance(inner, ast.Constant) and isinstance(inner.value, str):
                    self.strings.add(inner.value)
        files = files_behind(imports, scope.module.values.get("__package__"))
        parts = [text, *sorted(map(_hash_of_file, files))]
        return " ".join(parts + self._read(text, self._scopes.variables_read(scope, nodes)))

    def _read(self, reader: str, variables: Mapping[str, Variable]) -> list[str]:
        """Describe the local variables among these. Globals wait, since they lead in circles."""
        parts = []
        for name, variable in variables.items():
            if variable.scope.outer:
                parts.append(f"{name}={self._variable(variable)}")
            else:
                self._waiting.append((f"{name} in {reader}", variable))
        return parts

    def _function(self, function: FunctionType) -> str:
        node, scope = self._scopes.of_function(function)
        code = function.__code__
        if node is None:
            text = _hash(source.instructions(code))
            self.strings.update(value for value in code.co_consts if isinstance(value, str))
            variables = {}
            for dotted in sorted(source.globals_read(code) | {(name,) for name in scope.values}):
                variable = self._scopes.resolve(scope, dotted)
                if variable:
                    variables[dotted[0]] = variable
            defaults = self._value([function.__defaults__, function.__kwdefaults__])
            return " ".join([text, defaults, *self._read(text, variables)])
        # A default was computed when the function was made, from what its names meant then.
        defaults_made = list(zip(function.__defaults__ or (), node.args.defaults, strict=False))
        for argument, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
            if default and argument.arg in (function.__kwdefaults__ or {}):
                defaults_made.append(((function.__kwdefaults__ or {})[argument.arg], default))
        parts = [self._code(scope, [node])]
        for value, default in defaults_made:
            parts.append(self._computed(value, scope, [default]))
        return " ".join(parts)

    def _class(self, cls: type) -> str:
        nodes, scope = self._scopes.of_class(cls)
        parts = [cls.__name__, self._value(cls.__bases__)]
        if nodes:
            parts.append(self._code(scope.outer or scope, nodes))
        for name in sorted(vars(cls)):
            if self._is_written_by_the_user(Variable(scope, name), has_source=bool(nodes)):
                parts.append(f"{name}={self._variable(Variable(scope, name))}")
        return " ".join(parts)

    def _is_written_by_the_user(self, member: Variable, has_source: bool) -> bool:
        """Tell a class's own members from what each version of Python or of a library adds."""
        value = member.value
        if member.name in ("__doc__", "__slots__"):
            return False
        if member.statements:
            return not inspect.isdatadescriptor(value) or isinstance(value, property)
        for function in (value, *_functions_inside(value)):
            if self._scopes.is_own_function(function):
                is_generated = function.__code__.co_filename.startswith("<")
                is_annotations = member.name.startswith("__annotate")
                return not is_annotations and not (has_source and is_generated)
        is_descriptor = hasattr(type(value), "__get__")
        return (
            not is_descriptor
            and not member.name.startswith(("__", "_abc_", "_sklearn_"))
            and (not has_source or not member.name.startswith("_"))
        )

    def _module(self, module: ModuleType) -> str:
        """Describe a module that is used as a whole, so that any of its names may be read."""
        scope = self._scopes.of_module(vars(module))
        files = [getattr(module, "__file__", None), *files_imported(module)]
        text = _hash(" ".join(sorted(_hash_of_file(file) for file in files if file)))
        for name in syntax.bound_names(scope.body) & vars(module).keys():
            variable = self._scopes.resolve(scope, [name])
            if variable:
                self._waiting.append((f"{name} in {text}", variable))
        return text

    def _definition(self, value: Any) -> str:
        """Describe a function, a class or a module of the user's, once."""
        if value not in self._of_definitions:
            self._of_definitions[value] = "itself"
            if inspect.isclass(value):
                text = self._class(value)
            elif inspect.ismodule(value):
                text = self._module(value)
            else:
                text = self._function(value)
            self._of_definitions[value] = _hash(text)
        return self._of_definitions[value]

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        """Give the parts of a value that has them by name."""
        if inspect.isclass(value) or inspect.ismodule(value) or isinstance(value, enum.Enum):
            return None
        if isinstance(value, partial | partialmethod):
            return {**value.keywords, "": [value.func, *value.args]}
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(type(value), "get_params"):
            return value.get_params(deep=False)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return value._asdict()
        if isinstance(value, SimpleNamespace | argparse.Namespace):
            return vars(value)
        if not self._scopes.is_own_class(type(value)) or isinstance(
            value, (*_PLAIN, list, tuple, set)
        ):
            return None
        if hasattr(value, "named_children"):  # The rest of a torch module is torch's machinery.
            public = {name: part for name, part in vars(value).items() if name[0] != "_"}
            return {**public, "": [dict(value.named_children()), value.state_dict()]}
        fields = dict(getattr(value, "__dict__", {}))
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if inspect.ismemberdescriptor(member) and hasattr(value, name):
                    fields[name] = getattr(value, name)
        return fields

    def _object(self, value: Any, fields: Mapping[Any, Any]) -> str:
        parts = [f"{self._value(key)}: {self._value(part)}" for key, part in fields.items()]
        return f"{self._value(type(value))}({', '.join(sorted(parts))})"

    def _value(self, value: Any) -> str:
        """Describe any value."""
        if type(value) in _PLAIN:
            if isinstance(value, str):
                self.strings.add(value)
            return ascii(value)
        if value is UNKNOWN:
            return "unknown"
        if isinstance(value, _NO_SETTINGS) or type(value).__module__ == "typing":
            return "no setting"
        scopes = self._scopes
        if (
            scopes.is_own_function(value)
            or scopes.is_own_class(value)
            or scopes.is_own_module(value)
        ):
            return self._definition(value)
        if id(value) in self._open:
            return "itself"
        self._open.append(id(value))
        text = self._compound(value)
        self._open.pop()
        return text

    def _compound(self, value: Any) -> str:
        """Describe a value that is neither plain nor a definition of the user's."""
        wrapped = [] if inspect.isclass(value) else _functions_inside(value)
        if wrapped:
            innermost = inspect.unwrap(wrapped[0]) if wrapped[0] else None
            if len(wrapped) == 1 and not self._scopes.is_own_function(innermost):
                return self._value(innermost)  # A library may add decorators in its next version.
            return self._value(wrapped)
        if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
            return str(getattr(value, "__name__", ""))
        if isinstance(value, enum.Enum):
            return f"{self._value(type(value))}.{value.name}={self._value(value.value)}"
        fields = self._fields(value)
        if fields is not None:
            return self._object(value, fields)
        if isinstance(value, list | tuple | deque):
            return f"{self._value(type(value))}({', '.join(map(self._value, value))})"
        if isinstance(value, Set):
            return f"set({', '.join(sorted(map(self._value, value)))})"
        if isinstance(value, os.PathLike):
            return f"path({os.fspath(value)!a})"
        return self._of_a_library(value)

    def _of_a_library(self, value: Any) -> str:
        """Describe an array, or any other object of a library's."""
        array = _as_array(value)
        if hasattr(array, "dtype") and hasattr(array, "tobytes"):
            if not array.shape or array.dtype.hasobject:
                return self._value(array.tolist())
            return f"array({array.dtype.str}, {array.shape}, {_hash(array.tobytes())})"
        text = _ADDRESS.sub("", repr(value))
        if text == repr(value):
            return text
        self._met_opaque = True
        attributes = getattr(value, "__dict__", {})
        public = {name: part for name, part in attributes.items() if not name.startswith("_")}
        return self._object(value, public)
