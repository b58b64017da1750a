"""Checks that do what a job will do: build its data and its algorithm, take a step, and resume."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from dare_domainbed.checks.context import Preflight
from dare_domainbed.errors import UserError
from dare_domainbed.host.training import smoke_test, train_script
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.notices import Finding

# This machine may lack what a node has: memory, a GPU, or a way to the hub.
_NO_MEMORY = re.compile(r"can't allocate|MemoryError", re.IGNORECASE)
_NO_GPU = re.compile(r"cuda|nvidia", re.IGNORECASE)
_LARGER_SIZE = 8


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    return textwrap.shorten(f"{kind}{error}", 400).rstrip(".")


@dataclass(frozen=True)
class CannotResume(Finding):
    """The jobs of these algorithms must be told to save nothing."""

    algorithms: Sequence[str]


def _restarts(algorithms: Sequence[str], who: str, reason: str) -> Finding:
    text = "Its jobs will start again at step 0, so the time limit must cover a whole one."
    return CannotResume("warning", f"{who} cannot resume: {reason}. {text}", tuple(algorithms))


def loop(context: Preflight) -> Iterator[Finding]:
    if context.options and context.algorithms and (fault := train_script.fault()):
        if "needed" in context.options:
            yield Finding("error", f'This DomainBed cannot have evaluate = "needed": {fault}.')
        else:
            yield _restarts(context.algorithms, "This DomainBed", fault)


def _failure(who: str, case: smoke_test.Case, error: Exception, gpu: bool) -> Finding:
    reason = _reason(error)
    offline = isinstance(error, OSError) or isinstance(error.__cause__, OSError)
    unfetched = offline and not case.has_its_weights
    if unfetched or _NO_MEMORY.search(reason) or (gpu and _NO_GPU.search(reason)):
        return Finding("warning", f"{who} could not be tried on this machine: {reason}.")
    return Finding("error", f"{who} would fail in every job: {reason}.")


def _try_network(case: smoke_test.Case) -> Finding:
    """Building it passes an image through it."""
    who = f"{case.overrides['timm_backbone']} on {case.dataset}"
    try:
        with smoke_test.aside():
            case.build()
    except Exception as error:  # Networks and download clients raise many kinds.
        return _failure(who, case, error, gpu=False)
    return Finding("ok", f"{who} gives features.")


def _smallest_step(case: smoke_test.Case, resumes: bool) -> tuple[smoke_test.Case, str | None]:
    """The smallest trial is the quickest, but an algorithm may need more rows or classes."""
    try:
        return case, smoke_test.first_step(case, resumes)
    except Exception as error:
        if isinstance(error, UserError | OSError) or _NO_MEMORY.search(repr(error)):
            raise
        if case.size < _LARGER_SIZE:
            return _smallest_step(replace(case, size=_LARGER_SIZE), resumes)
        if whole := smoke_test.with_a_whole_batch(case):
            return whole, smoke_test.first_step(whole, resumes)
        raise


def _try(case: smoke_test.Case, context: Preflight) -> Finding:
    gpu = bool(context.slurm) or context.gpu or torch.cuda.is_available()
    resumes = "resume" in context.options and not train_script.fault()
    with smoke_test.aside(gpu):
        try:
            tried, reason = _smallest_step(case, resumes)
        except Exception as error:  # Anyone's algorithm may raise anything.
            return _failure(case.label, case, error, gpu)
        if resumes and (reason := reason or smoke_test.hidden_state(tried)):
            return _restarts([case.algorithm], case.algorithm, reason)
    return Finding("ok", f"{case.label} takes a step{', and can resume' if resumes else ''}.")


def first_steps(context: Preflight) -> Iterator[Finding]:
    if not (context.trains if context.algorithms else context.networks):
        return
    shapes = {}
    for dataset in context.listings:  # These have passed the checks of the data.
        try:
            with smoke_test.aside():
                shapes[dataset] = smoke_test.dataset_shape(
                    dataset, context.data_dir, context.overrides
                )
        except Exception as error:  # So may the code of a dataset.
            old_pandas = dataset == "WILDSFMoW" and "time data" in str(error)
            hint = " WILDS reads its dates only with pandas 1." if old_pandas else ""
            text = f"{dataset} cannot be built, so every job would fail: {_reason(error)}.{hint}"
            yield Finding("error", text)
    if context.algorithms:
        rest = context.networks, context.overrides, context.unlabelled
        yield from (
            _try(case, context) for case in smoke_test.cases(context.algorithms, shapes, *rest)
        )
    elif of_timm := [network for network in context.networks if not is_custom(network)]:
        yield from map(_try_network, smoke_test.cases(["ERM"], shapes, of_timm, context.overrides))
