"""Checks that do what a job will do: build its data and its algorithm, take a step, and resume."""

import re
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from dare_domainbed.checks.context import Preflight
from dare_domainbed.errors import UserError
from dare_domainbed.host.backbones.tracing import network_and_head
from dare_domainbed.host.backbones.trained import build_algorithm
from dare_domainbed.host.training import smoke_test, train_script
from dare_domainbed.host.training.smoke_test import SmokeTest
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.notices import Finding
from dare_domainbed.user_code.modules import is_the_users, package_of

# This machine may lack what a node has: memory, a GPU, or a way to the hub.
_NO_MEMORY = re.compile(r"can't allocate|MemoryError", re.IGNORECASE)
_NO_GPU = re.compile(r"cuda|nvidia", re.IGNORECASE)
_LARGER_SIZE = 8
_LONGEST_REASON = 400


@dataclass(frozen=True)
class CannotResume(Finding):
    """The jobs of these algorithms must be told to save nothing."""

    algorithms: Sequence[str]


def _place_of(error: Exception) -> str:
    """Name the last line of the user's code that an error came through, or else of DomainBed's."""
    of_the_user = of_domainbed = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        place = f" (in {frame.f_code.co_filename}, line {line})"
        if is_the_users(module):
            of_the_user = place
        elif package_of(module) == "domainbed":
            of_domainbed = place
    return of_the_user or of_domainbed


def _reason(error: Exception) -> str:
    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    text = textwrap.shorten(f"{kind}{error}", _LONGEST_REASON).rstrip(".")
    return text + _place_of(error) if kind else text


def _cannot_resume(algorithms: Sequence[str], subject: str, reason: str) -> Finding:
    text = (
        f"{subject} cannot resume: {reason}. Its jobs will start again at step 0, so the time "
        "limit must cover a whole one."
    )
    return CannotResume("warning", text, tuple(algorithms))


def training_loop(context: Preflight) -> Iterator[Finding]:
    """Check that the checkout's training script allows the options that the jobs get."""
    if not context.options or not context.algorithms:
        return
    fault = train_script.fault()
    if fault and "needed" in context.options:
        yield Finding("error", f'This DomainBed cannot have evaluate = "needed": {fault}.')
    elif fault and "resume" in context.options:
        yield _cannot_resume(context.algorithms, "This DomainBed", fault)


def _failure(subject: str, test: SmokeTest, error: Exception, excuse_no_gpu: bool) -> Finding:
    """Give an error, or only a warning if the cause may lie in this machine.

    `excuse_no_gpu` is for work that may get a GPU where it really runs.
    """
    reason = _reason(error)
    is_offline = isinstance(error, OSError) or isinstance(error.__cause__, OSError)
    lacks_weights = is_offline and not test.has_its_weights
    lacks_a_gpu = excuse_no_gpu and _NO_GPU.search(reason)
    if lacks_weights or lacks_a_gpu or _NO_MEMORY.search(reason):
        return Finding("warning", f"{subject} could not be tried on this machine: {reason}.")
    return Finding("error", f"{subject} would fail in every job: {reason}.")


def _try_network(test: SmokeTest) -> Finding:
    """Build a network, which passes an image through it."""
    subject = f"{test.overrides['timm_backbone']} on {test.dataset}"
    try:
        with smoke_test.without_side_effects():
            test.build()
    except Exception as error:  # Networks and download clients raise many kinds.
        return _failure(subject, test, error, excuse_no_gpu=False)
    return Finding("ok", f"{subject} gives features.")


def _smallest_step(test: SmokeTest, resumes: bool) -> tuple[SmokeTest, str | None]:
    """Take a step with as few rows and classes as the algorithm allows, which is the quickest.

    Give the test that did so, and any reason why the algorithm cannot resume.
    """
    try:
        return test, smoke_test.first_step(test, resumes)
    except Exception as error:
        if isinstance(error, UserError | OSError) or _NO_MEMORY.search(repr(error)):
            raise
        if test.size < _LARGER_SIZE:
            return _smallest_step(replace(test, size=_LARGER_SIZE), resumes)
        whole = smoke_test.with_a_whole_batch(test, error)
        if whole is None:
            raise
        return whole, smoke_test.first_step(whole, resumes)


def _try_algorithm(test: SmokeTest, context: Preflight) -> Finding:
    gpu = bool(context.slurm) or context.gpu or torch.cuda.is_available()
    resumes = "resume" in context.options and not train_script.fault()
    with smoke_test.without_side_effects(gpu):
        try:
            passed, reason = _smallest_step(test, resumes)
        except Exception as error:  # Anyone's algorithm may raise anything.
            return _failure(test.label, test, error, gpu)
        if not resumes:
            return Finding("ok", f"{test.label} takes a step.")
        reason = reason or smoke_test.hidden_state(passed)
    if reason:
        return _cannot_resume([test.algorithm], test.algorithm, reason)
    return Finding("ok", f"{test.label} takes a step, and can resume.")


def _input_shapes(context: Preflight) -> tuple[dict[str, tuple[int, ...]], list[Finding]]:
    """Give the shape of each dataset's inputs, and an error for each that cannot be built."""
    shapes, errors = {}, []
    for dataset in context.listings:  # These have passed the checks of the data.
        try:
            with smoke_test.without_side_effects():
                shapes[dataset] = smoke_test.dataset_shape(
                    dataset, context.data_dir, context.overrides
                )
        except Exception as error:  # The code of a dataset may raise anything.
            text = f"{dataset} cannot be built, so every job would fail: {_reason(error)}."
            if dataset == "WILDSFMoW" and "time data" in str(error):
                text += " WILDS reads its dates only with pandas 1."
            errors.append(Finding("error", text))
    return shapes, errors


def first_steps(context: Preflight) -> Iterator[Finding]:
    """Try each algorithm that is still to train. With no algorithms, try each frozen network."""
    if context.algorithms and not context.trains:
        return
    if not context.algorithms and not context.networks:
        return
    shapes, errors = _input_shapes(context)
    yield from errors
    for test in smoke_test.cases(
        context.algorithms, shapes, context.networks, context.overrides, context.unlabelled
    ):
        yield _try_algorithm(test, context)
    timm_networks = [network for network in context.networks if not is_custom(network)]
    if timm_networks and not context.algorithms:
        for test in smoke_test.cases(["ERM"], shapes, timm_networks, context.overrides):
            yield _try_network(test)


def _find_network_and_head(test: SmokeTest) -> None:
    """Do what fitting a head on this algorithm will do, after one step of training."""
    algorithm = build_algorithm(test.algorithm, test.hparams, test.shape, test.size, test.n_domains)
    with smoke_test.without_side_effects():
        with suppress(Exception):  # `first_steps` judges that, with as many rows as it needs.
            test.step(algorithm)  # Its first step may make the network that it predicts with.
        network_and_head(algorithm, test.input_shape)


def backbones(context: Preflight) -> Iterator[Finding]:
    """Check that heads can stand on each algorithm's network, so that none trains in vain."""
    names = [name for name in context.backbones if name != "ERM"]
    if not names:
        return
    shapes, _ = _input_shapes(context)
    for test in smoke_test.cases(
        names, shapes, context.networks, context.overrides, context.unlabelled
    ):
        try:
            _find_network_and_head(test)
        except UserError as error:
            yield Finding("error", str(error))
        except Exception as error:  # Anyone's algorithm may raise anything.
            yield _failure(f"Fitting heads on {test.label}", test, error, excuse_no_gpu=True)
