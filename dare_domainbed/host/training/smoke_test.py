"""An algorithm built as a job builds it, and tried on a few made-up inputs, on the CPU."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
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
_USUAL_BATCH = 32


class _Loader:
    """Stands for DomainBed's loader of a domain whose rows are one batch."""

    def __init__(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        self.dare_rows = torch.utils.data.TensorDataset(*batch)


@dataclass(frozen=True)
class Case:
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
        return f"{self.algorithm}{f' with {network}' if network else ''} on {self.dataset}"

    @property
    def has_its_weights(self) -> bool:
        pretrained = has_pretrained_backbone(self.dataset, self.hparams)
        return not pretrained or all(needed(self.hparams).values())

    def on_digits(self) -> "Case":
        """Give the same with the digits' small network, on which steps cost next to nothing."""
        own = {k: v for k, v in self.overrides.items() if k not in our_hparams.FOR_EVERY_ALGORITHM}
        return replace(self, dataset="DebugDigits", overrides=own, shape=digits.INPUT_SHAPE)

    def batches(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        size = self.hparams.get("timm_input_size") if self.shape == _LARGE else None
        shape = (3, size, size) if size else self.shape
        labels = torch.arange(self.size)
        return [(torch.randn(self.size, *shape), labels) for _ in range(self.n_domains)]

    def step(self, algorithm: Any) -> torch.Tensor:
        """Give some inputs that it saw."""
        batches = self.batches()
        sources = list(map(_Loader, batches))  # They must live through the step.
        for loader in [*sources, *sources[: self.unlabelled]]:
            loaders.note_labels(loader, loader.dare_rows.tensors[1])
        algorithm.update(batches, [batches[0][0]] if self.unlabelled else None)
        return batches[0][0]

    def offline(self) -> AbstractContextManager[None]:
        """Weights that are not here yet are not fetched for a smoke test."""
        return nullcontext() if self.has_its_weights else without_downloads()

    def build(self) -> Any:
        cls = modules.load("algorithms").get_algorithm_class(self.algorithm)
        with self.offline():
            return cls(self.shape, self.size, self.n_domains, dict(self.hparams))


def cases(
    algorithms: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    networks: Sequence[str],
    overrides: Hparams,
    unlabelled: bool = False,
) -> list[Case]:
    """`shapes` are those of the datasets' inputs. Of those that are alike, one stands for all."""
    alike: dict[tuple[Any, int], str] = {}
    for dataset, shape in shapes.items():
        n_domains = min(max(declarations.n_environments(dataset) - 1, 1), _MOST_DOMAINS)
        alike.setdefault((shape, n_domains), dataset)
    chosen = [{"timm_backbone": network} for network in networks] or [{}]
    return [
        Case(name, dataset, {**overrides, **network}, shape, n_domains, unlabelled)
        for ((shape, n_domains), dataset), network, name in product(
            alike.items(), chosen, algorithms
        )
    ]


@contextmanager
def aside(gpu: bool = True) -> Iterator[None]:
    """Leave no mark on this process. With `gpu`, jobs will have one, so naming it is no fault."""
    on_cpu = CudaOnCpu() if gpu else nullcontext()
    with random_state_kept(), on_cpu, redirect_stdout(io.StringIO()), warnings_kept():
        yield


def first_step(case: Case, resumes: bool) -> str | None:
    """Raise what a job's first step would. If it `resumes`, give any reason why it cannot."""
    state, reason = None, None
    algorithm = case.build()
    try:
        state = State({"algorithm": algorithm}, ["algorithm"]) if resumes else None
    except CannotSave as error:
        reason = str(error)
    with case.offline():  # Fish builds a network at each step.
        inputs = case.step(algorithm)
    if not our_hparams.is_our_head(case.algorithm):  # So few rows would make no head.
        algorithm.eval()
        with torch.no_grad():
            algorithm.predict(inputs)
    try:
        if state:
            state.capture()
    except CannotSave as error:
        reason = str(error)
    return reason


def with_a_whole_batch(case: Case) -> Case | None:
    """If `case` fails only for having fewer rows than a job, give a case that does not."""

    def steps(one: Case) -> bool:
        with suppress(Exception):
            first_step(one, resumes=False)
            return True
        return False

    whole = replace(case.on_digits(), size=case.overrides.get("batch_size", _USUAL_BATCH))
    return whole if not steps(case.on_digits()) and steps(whole) else None


def _weights_after(algorithm: Any, case: Case, n_steps: int) -> list[torch.Tensor]:
    for _ in range(n_steps):
        case.step(algorithm)
    return [one.detach().clone().nan_to_num() for one in algorithm.parameters()]


def hidden_state(case: Case) -> str | None:
    """Stop and resume on the digits' small network, which shows state that a save misses."""
    small = case.on_digits()
    try:
        state = State({"algorithm": (algorithm := small.build())}, ["algorithm"])
        _weights_after(algorithm, small, 2)
        snapshot, file = state.capture(), io.BytesIO()
        torch.save(snapshot.tensors, file)
        unbroken = _weights_after(algorithm, small, 2)
        state = State({"algorithm": (algorithm := small.build())}, ["algorithm"])
    except CannotSave as error:
        return str(error)
    except Exception:  # It needs its own network, on which its first step has been tried.
        return None
    try:
        file.seek(0)
        state.restore(Snapshot(snapshot.graph, torch.load(file, weights_only=True)))
        if all(map(torch.equal, unbroken, _weights_after(algorithm, small, 2))):
            return None
    except Exception as error:  # A user's code, on state that is not whole.
        return f"a test that was stopped and resumed failed with {error!r}"
    return "a test that was stopped and resumed ended with other weights, so some state is hidden"


def save_bytes(case: Case, averaged: bool) -> int | None:
    """Count the weights, a gradient and Adam's two moments, and any running mean in float64."""
    with suppress(Exception), aside(), without_downloads():  # A launch names the fault.
        algorithm = case.build()
        parts = vars(algorithm).values()
        groups = (g for one in parts for g in getattr(one, "param_groups", ()))
        trained = {one for group in groups for one in group["params"] if one.requires_grad}
        weights = sum(one.nbytes for one in (*algorithm.parameters(), *algorithm.buffers()))
        mean = sum(one.nbytes for one in algorithm.state_dict().values()) if averaged else 0
        return weights + 3 * sum(one.nbytes for one in trained) + 2 * mean
    return None


def usual_shape(dataset: str) -> tuple[int, ...]:
    return SMALL_IMAGES.get(dataset, _LARGE)


def dataset_shape(dataset: str, data_dir: Path | None, overrides: Hparams) -> tuple[int, ...]:
    """Build a dataset that is not known to be a folder of images or of digits, and read a row."""
    if dataset in SMALL_IMAGES or declarations.image_folder(dataset, data_dir):
        return usual_shape(dataset)
    hparams = {**our_hparams.default_hparams("ERM", dataset), **overrides}
    built = DatasetSpec(dataset, hparams, data_dir).build()
    for env in filter(len, built):
        env[0]
    return tuple(built.input_shape)
