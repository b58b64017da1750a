"""The ways in which unsaved flags and counters may have switched an algorithm's `predict`."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from dare_domainbed.errors import UserError
from dare_domainbed.host.backbones.tracing import Trace, are_close, trace_predict
from dare_domainbed.host.backbones.unsaved_state import Attribute
from dare_domainbed.notices import abridged

# A counter at this value is past any step at which an algorithm changes its ways.
_LATE = 10**9
# Every combination is traced once.
_MOST_SWITCHES = 6

Setting = dict[Attribute, Any]


def unsaved_state_error(algorithm: str, attributes: Sequence[object], outcome: str) -> UserError:
    """Word the refusal of an algorithm whose `predict` cannot be had from its checkpoint."""
    return UserError(
        f"The predict of {algorithm} reads {abridged(attributes)}, which training changes and a "
        f"checkpoint does not fully describe. {outcome} Make each a module or a buffer "
        "(register_buffer) in __init__, and train again."
    )


def is_switch(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def _values_to_try(initial: float) -> list[Any]:
    """Give the initial value, and one that stands for its change. A counter may also count down."""
    if isinstance(initial, bool):
        return [initial, not initial]
    return list(dict.fromkeys([initial, _LATE, 0]))


def apply(setting: Setting, algorithm: Any) -> None:
    for attribute, value in setting.items():
        attribute.set(algorithm, value)


def _route(setting: Setting, trace: Trace) -> tuple[Any, ...]:
    """Give what tells one branch of `predict` from another: the flags, and the modules it ran."""
    flags = [value for value in setting.values() if isinstance(value, bool)]
    return (*flags, *(id(call.module) for call in trace.calls))


def distinct_settings(
    algorithm: Any, switches: Sequence[Attribute], input_shape: Sequence[int]
) -> list[Setting]:
    """Give one setting of the switches for each different thing that `predict` then computes.

    A number that enters the result itself, as a temperature does, could have had any value. That
    is refused.
    """
    name = type(algorithm).__name__
    if len(switches) > _MOST_SWITCHES:
        raise unsaved_state_error(name, switches, "They are too many to try.")
    choices = [_values_to_try(switch.get(algorithm)) for switch in switches]
    by_route: dict[tuple[Any, ...], Trace] = {}
    distinct: list[tuple[Setting, Trace]] = []
    for values in product(*choices):
        setting = dict(zip(switches, values, strict=True))
        apply(setting, algorithm)
        try:
            trace = trace_predict(algorithm, input_shape)
        except Exception:  # A user's code, in a state that training cannot have left it in.
            continue
        same_route = by_route.setdefault(_route(setting, trace), trace)
        if not are_close(trace.logits, same_route.logits):
            raise unsaved_state_error(name, switches, "Its logits depend on their values.")
        if not any(are_close(trace.logits, other.logits) for _, other in distinct):
            distinct.append((setting, trace))
    return [setting for setting, _ in distinct]
