"""An algorithm built as a job builds it, and tried on a few made-up inputs, on the CPU."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.data import digits
from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.devices import random_state_kept
from dare_domainbed.host import declarations, modules
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.backbones.cuda_on_cpu import CudaOnCpu
from dare_domainbed.host.backbones.pretrained import has_pretrained_backbone, needed
from dare_domainbed.host.job_data import DatasetSpec
from dare_domainbed.host.patches.networks import without_downloads
from dare_domainbed.host.training import loaders
from dare_domainbed.host.training.resume.graph import CannotSave, Snapshot
from dare_domainbed.host.training.resume.state import State
from dare_domainbed.notices import warnings_kept
from dare_domainbed.store.job import Hparams

_LARGE = (3, 224, 224)
_MOST_DOMAINS = 3
_USUAL_BATCH = 32  # DomainBed's default.
_STEPS_AROUND_A_SAVE = 2  # The first makes the optimizer's state, and the second reads it.


class _Loader:
    """Stands for DomainBed's loader of a domain whose rows are one batch."""

    def __init__(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        self.dare_rows = torch.utils.data.TensorDataset(*batch)


@dataclass(frozen=True)
class SmokeTest:
    """One algorithm with one network."""

    algorithm: str
    dataset: str
    overrides: Hparams
    shape: tuple[int, ...]
    n_domains: int = _MOST_DOMAINS
    unlabelled: bool = False
    """Whether the job is one of domain adaptation."""
    size: int = 2
    """The classes, and the rows of a batch."""

    @property
    def hparams(self) -> Hparams:
        defaults = our_hparams.default_hparams(self.algorithm, self.dataset)
        return {**defaults, **self.overrides, "batch_size": self.size}

    @property
    def label(self) -> str:
        network = self.overrides.get("timm_backbone")
        if network:
            return f"{self.algorithm} with {network} on {self.dataset}"
        return f"{self.algorithm} on {self.dataset}"

    @property
    def has_its_weights(self) -> bool:
        pretrained = has_pretrained_backbone(self.dataset, self.hparams)
        return not pretrained or all(needed(self.hparams).values())

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of an input as it is loaded. `shape` is what the dataset states."""
        size = self.hparams.get("timm_input_size")
        return (3, size, size) if size and self.shape == _LARGE else self.shape

    def on_digits(self) -> "SmokeTest":
        """Give the same with the digits' small network, on which steps cost next to nothing."""
        overrides = dict(self.overrides)
        for key in our_hparams.FOR_EVERY_ALGORITHM:
            overrides.pop(key, None)
        return replace(self, dataset="DebugDigits", overrides=overrides, shape=digits.INPUT_SHAPE)

    def offline(self) -> AbstractContextManager[None]:
        """Keep weights that are not here yet from being fetched for a smoke test."""
        return nullcontext() if self.has_its_weights else without_downloads()

    def build(self) -> Any:
        cls = modules.load("algorithms").get_algorithm_class(self.algorithm)
        with self.offline():
            return cls(self.shape, self.size, self.n_domains, dict(self.hparams))

    def step(self, algorithm: Any) -> torch.Tensor:
        """Update the algorithm once, and give the inputs of its first domain."""
        labels = torch.arange(self.size)
        shape = (self.size, *self.input_shape)
        batches = [(torch.randn(shape), labels) for _ in range(self.n_domains)]
        first_inputs = batches[0][0]
        stand_ins = list(map(_Loader, batches))  # They must live through the step.
        if self.unlabelled:
            stand_ins.append(stand_ins[0])
        for loader in stand_ins:
            loaders.note_labels(loader, labels)
        with self.offline():  # Fish builds a network at each step.
            algorithm.update(batches, [first_inputs] if self.unlabelled else None)
        return first_inputs


def cases(
    algorithms: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    networks: Sequence[str],
    overrides: Hparams,
    unlabelled: bool = False,
) -> list[SmokeTest]:
    """Give a test of each algorithm with each network and each kind of dataset.

    `shapes` are those of the datasets' inputs. Of datasets that are alike, one stands for all.
    """
    kinds: dict[tuple[tuple[int, ...], int], str] = {}
    for dataset, shape in shapes.items():
        n_training_domains = max(declarations.n_environments(dataset) - 1, 1)
        kinds.setdefault((shape, min(n_training_domains, _MOST_DOMAINS)), dataset)
    tests = []
    for (shape, n_domains), dataset in kinds.items():
        for network, name in product(networks or [""], algorithms):
            given = {**overrides, "timm_backbone": network} if network else overrides
            tests.append(SmokeTest(name, dataset, given, shape, n_domains, unlabelled))
    return tests


@contextmanager
def without_side_effects(gpu: bool = True) -> Iterator[None]:
    """Leave no mark on this process. With `gpu`, jobs will have one, so naming it is no fault."""
    on_cpu = CudaOnCpu() if gpu else nullcontext()
    with random_state_kept(), on_cpu, redirect_stdout(io.StringIO()), warnings_kept():
        yield


def _state_of(algorithm: Any) -> State:
    return State({"algorithm": algorithm}, ["algorithm"])


def first_step(test: SmokeTest, resumes: bool) -> str | None:
    """Raise what a job's first step would. If it `resumes`, give any reason why it cannot."""
    algorithm = test.build()
    state, reason = None, None
    try:
        if resumes:
            state = _state_of(algorithm)
    except CannotSave as error:
        reason = str(error)
    inputs = test.step(algorithm)
    if not our_hparams.is_our_head(test.algorithm):  # So few rows would make no head.
        algorithm.eval()
        with torch.no_grad():
            algorithm.predict(inputs)
    try:
        if state:
            state.capture()
    except CannotSave as error:
        reason = str(error)
    return reason


def _error_of(test: SmokeTest) -> str | None:
    try:
        first_step(test, resumes=False)
    except Exception as error:  # Anyone's algorithm may raise anything.
        return repr(error)
    return None


def with_a_whole_batch(test: SmokeTest, error: Exception) -> SmokeTest | None:
    """If `test` may have raised `error` for lack of rows, give one that has as many as a job.

    A whole batch is costly on a large network, so the digits' stands in where it can.
    """
    whole = replace(test, size=test.overrides.get("batch_size", _USUAL_BATCH))
    on_digits = _error_of(test.on_digits())
    if on_digits is None or whole.size <= test.size:
        return None
    if _error_of(whole.on_digits()) is None:
        return whole.on_digits()
    needs_its_own_network = on_digits != repr(error)
    return whole if needs_its_own_network else None


def _weights_after_steps(algorithm: Any, test: SmokeTest) -> list[torch.Tensor]:
    for _ in range(_STEPS_AROUND_A_SAVE):
        test.step(algorithm)
    return [weight.detach().clone().nan_to_num() for weight in algorithm.parameters()]


def _fault_of_resuming(test: SmokeTest) -> str | None:
    """Train, save and train on; then resume from that save, and compare the weights."""
    algorithm = test.build()
    state = _state_of(algorithm)
    _weights_after_steps(algorithm, test)
    snapshot = state.capture()
    file = io.BytesIO()
    torch.save(snapshot.tensors, file)
    unbroken = _weights_after_steps(algorithm, test)

    algorithm = test.build()
    state = _state_of(algorithm)
    file.seek(0)
    try:
        state.restore(Snapshot(snapshot.graph, torch.load(file, weights_only=True)))
        resumed = _weights_after_steps(algorithm, test)
    except Exception as error:  # A user's code, on state that is not whole.
        return f"a test that was stopped and resumed failed with {error!r}"
    if all(map(torch.equal, unbroken, resumed)):
        return None
    return "a test that was stopped and resumed ended with other weights, so some state is hidden"


def hidden_state(test: SmokeTest) -> str | None:
    """Say why the algorithm does not resume exactly, if it does not.

    It is tried on the digits' small network, and on its own if it cannot train on that.
    """
    for attempt in (test.on_digits(), test):
        try:
            return _fault_of_resuming(attempt)
        except CannotSave as error:
            return str(error)
        except Exception:  # Anyone's algorithm may raise anything.
            continue
    return None  # A job checks its state again at each save.


def save_bytes(test: SmokeTest, averaged: bool) -> int | None:
    """Count the weights, a gradient and Adam's two moments, and any running mean in float64."""
    try:
        with without_side_effects(), without_downloads():
            algorithm = test.build()
            trained: set[torch.Tensor] = set()
            for attribute in vars(algorithm).values():
                for group in getattr(attribute, "param_groups", ()):
                    trained.update(weight for weight in group["params"] if weight.requires_grad)
            total = sum(tensor.nbytes for tensor in (*algorithm.parameters(), *algorithm.buffers()))
            total += 3 * sum(weight.nbytes for weight in trained)
            if averaged:
                total += 2 * sum(tensor.nbytes for tensor in algorithm.state_dict().values())
    except Exception:  # A launch names the fault.
        return None
    return total


def usual_shape(dataset: str) -> tuple[int, ...]:
    return SMALL_IMAGES.get(dataset, _LARGE)


def dataset_shape(dataset: str, data_dir: Path | None, overrides: Hparams) -> tuple[int, ...]:
    """Give the shape of its inputs. One of an unknown kind is built, and a row of it is read."""
    if dataset in SMALL_IMAGES or declarations.image_folder(dataset, data_dir):
        return usual_shape(dataset)
    hparams = {**our_hparams.default_hparams("ERM", dataset), **overrides}
    built = DatasetSpec(dataset, hparams, data_dir).build()
    for env in built:
        if len(env):
            _ = env[0]
    return tuple(built.input_shape)
