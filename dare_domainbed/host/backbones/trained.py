"""The networks inside a job's model.pkl."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host import modules
from dare_domainbed.host.backbones.cuda_on_cpu import CudaOnCpu
from dare_domainbed.host.backbones.tracing import network_and_head
from dare_domainbed.host.hparams import check_algorithm, default_hparams
from dare_domainbed.host.patches.networks import without_downloads
from dare_domainbed.host.training.stock_route import layer_in
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.store.job import Hparams, Job

# What DomainBed's networks did before they had these hparams.
BEFORE_2024 = {"vit": False, "dinov2": False, "resnet50_augmix": False, "freeze_bn": True}
_SAVED = {"args", "model_dict", "model_input_shape", "model_hparams"}


@dataclass(frozen=True)
class Trained:
    """A network, cut into its featurizer and its linear head."""

    featurizer: Any
    head: Layer
    input_shape: tuple[int, ...]


def read_checkpoint(path: Path, job: Job | None) -> Any:
    """Refuse a checkpoint that is not of `job`, if one is given."""
    saved = load_checkpoint(path)
    if (
        not isinstance(saved, dict)
        or not saved.keys() >= _SAVED
        or not (theirs := Job.of_args(saved["args"]))
    ):
        raise UserError(f"{path} is not a checkpoint as DomainBed's training script saves them.")
    if job and (key := theirs.difference_from(job)):
        raise UserError(
            f"{path} is another job's: its {key} is {theirs.as_args()[key]}, not "
            f"{job.as_args()[key]}. Restore the right file."
        )
    return saved


def build_algorithm(name: str, hparams: Hparams, *sizes: Any) -> Any:
    """Build it with random weights. `sizes` are the input's shape, the classes and the domains."""
    if hparams.get("nonlinear_classifier"):
        raise UserError(f"Heads cannot be fitted on {name} with nonlinear_classifier.")
    check_algorithm(name)
    try:
        # TRM moves itself to a GPU as it is built, which heads have no need of.
        with without_downloads(), CudaOnCpu(), torch.random.fork_rng([]):
            return modules.load("algorithms").get_algorithm_class(name)(*sizes, dict(hparams))
    except (AssertionError, ImportError, LookupError, RuntimeError) as error:
        raise UserError(f"{name} cannot be built here: {error}") from error


def _as_erm(state: Any, shape: Sequence[int], hparams: Hparams) -> tuple[Any, Layer]:
    with without_downloads():
        featurizer = modules.load("networks").Featurizer(shape, hparams)
    prefix = "featurizer."
    featurizer.load_state_dict(
        {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}
    )
    return featurizer, layer_in(state, "head_" if "head_weight" in state else "classifier.")


def trained_of(saved: Any, path: Path) -> Trained:
    state, shape, args = saved["model_dict"], tuple(saved["model_input_shape"]), saved["args"]
    name, hparams = args["algorithm"], {**BEFORE_2024, **saved["model_hparams"]}
    if not state.get("head_fitted", True):
        raise UserError(f"{path} holds no head, since {name} is no linear layer.")
    try:
        if name == "ERM" or "head_weight" in state:
            return Trained(*_as_erm(state, shape, hparams), shape)
        sizes = shape, saved["model_num_classes"], saved["model_num_domains"]
        algorithm = build_algorithm(
            name, {**default_hparams(name, args["dataset"]), **hparams}, *sizes
        )
        for key, buffer in list(algorithm.named_buffers(recurse=False)):
            setattr(algorithm, key, state.get(key, buffer))  # GroupDRO's grows as it trains.
        # Some algorithms add to themselves as they train. Only what is missing could matter.
        if missing := algorithm.load_state_dict(state, strict=False).missing_keys:
            raise LookupError(f"it lacks {missing[0]}")
        with CudaOnCpu():
            return Trained(*network_and_head(algorithm, shape), shape)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path} does not hold a featurizer and a linear head as {name}'s does: {reason}"
        ) from error


def own_head(path: Path) -> Layer:
    return trained_of(read_checkpoint(path, None), path).head
