"""The arguments of a registration, with the expressions that made them."""

import ast
import inspect
from dataclasses import dataclass
from types import FrameType
from typing import Any

from dare_domainbed.user_code import source, syntax
from dare_domainbed.user_code.scopes import Scope, Scopes


@dataclass(frozen=True)
class Argument:
    """A value that was passed in a call, with the expression that made it, if that is known."""

    value: Any
    expression: ast.expr | None = None
    scope: Scope | None = None


def arguments_of_call(caller: FrameType, function: Any, **values: Any) -> dict[str, Argument]:
    """Pair the arguments that `caller` is passing to `function` with their expressions."""
    file = source.source_file(caller.f_code.co_filename)
    scopes = Scopes()
    # The values are copied, since a loop may go on to change them.
    module = scopes.of_module(dict(caller.f_globals))
    local_values = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
    calls = []
    for call in file.calls_at(caller.f_lineno):
        scope = scopes.around(call, file, module, local_values)
        dotted = syntax.dotted_name(call.func)
        variable = scope.find(dotted[0]) if dotted else None
        if variable and (variable.value is function or dotted[-1] == function.__name__):
            calls.append((call, scope))
    if len(calls) != 1 or any(isinstance(node, ast.Starred) for node in calls[0][0].args):
        return {name: Argument(value) for name, value in values.items()}
    [(call, scope)] = calls
    expressions = dict(zip(inspect.signature(function).parameters, call.args, strict=False))
    for keyword in call.keywords:
        expressions[keyword.arg or ""] = keyword.value
    return {name: Argument(value, expressions.get(name), scope) for name, value in values.items()}
