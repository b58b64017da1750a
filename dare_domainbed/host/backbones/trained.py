"""The networks inside a job's model.pkl."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host import modules
from dare_domainbed.host.backbones import switches
from dare_domainbed.host.backbones.cuda_on_cpu import CudaOnCpu
from dare_domainbed.host.backbones.restoring import restore
from dare_domainbed.host.backbones.tracing import network_and_head
from dare_domainbed.host.backbones.unsaved_state import Attribute, read_by_predict, unsaved_state
from dare_domainbed.host.hparams import check_algorithm, default_hparams
from dare_domainbed.host.patches.networks import without_downloads
from dare_domainbed.host.training.stock_route import layer_in
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.store.job import VARIANT_OF, Hparams, Job

# What DomainBed's networks did before they had these hparams.
BEFORE_2024 = {"vit": False, "dinov2": False, "resnet50_augmix": False, "freeze_bn": True}
_SAVED = {"args", "model_dict", "model_input_shape", "model_hparams"}
# All that ERM's state dict has. A fork's ERM may have more, such as a weight average.
_MODULES_OF_ERM = ("featurizer.", "classifier.", "network.")


@dataclass(frozen=True)
class Trained:
    """A network, cut into its featurizer and its linear head."""

    featurizer: Any
    head: Layer
    input_shape: tuple[int, ...]


@dataclass(frozen=True)
class PossibleNetworks:
    """The networks that a checkpoint's algorithm may have predicted with. Nearly always, one."""

    networks: list[Trained]
    in_doubt: tuple[str, ...] = ()
    """The attributes that `predict` reads and that had to be guessed. If there are any, only the
    job's recorded accuracies can show that a network is the right one."""
    is_traced: bool = True
    """Whether they were found by running the algorithm's `predict`, and not by ERM's names."""


def read_checkpoint(path: Path, job: Job | None) -> Any:
    """Read what DomainBed's script saved. Refuse a checkpoint that is not of `job`, if given."""
    saved = load_checkpoint(path)
    has_the_keys = isinstance(saved, dict) and saved.keys() >= _SAVED
    its_job = Job.of_args(saved["args"]) if has_the_keys else None
    if its_job is None:
        raise UserError(f"{path} is not a checkpoint as DomainBed's training script saves them.")
    if job is None:
        return saved
    key = its_job.difference_from(job)
    if key:
        raise UserError(
            f"{path} is another job's: its {key} is {its_job.as_args()[key]}, not "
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


def _as_erm(saved: Any) -> Trained:
    """Take the featurizer and the head by their names, with no need to build the algorithm."""
    state = saved["model_dict"]
    shape = tuple(saved["model_input_shape"])
    hparams = {**BEFORE_2024, **saved["model_hparams"]}
    with without_downloads():
        featurizer = modules.load("networks").Featurizer(shape, hparams)
    weights = {}
    for key, tensor in state.items():
        if key.startswith("featurizer."):
            weights[key.removeprefix("featurizer.")] = tensor
    featurizer.load_state_dict(weights)
    head = layer_in(state, "head_" if "head_fitted" in state else "classifier.")
    return Trained(featurizer, head, shape)


def _algorithm_of(saved: Any) -> str:
    """Give the algorithm that trained a checkpoint. For a variant, that is its parent."""
    return saved["model_hparams"].get(VARIANT_OF) or saved["args"]["algorithm"]


def _restored(saved: Any) -> tuple[Any, list[Attribute]]:
    """Give the checkpoint's algorithm, and the attributes that it had added to itself."""
    name, dataset = _algorithm_of(saved), saved["args"]["dataset"]
    hparams = {**default_hparams(name, dataset), **BEFORE_2024, **saved["model_hparams"]}
    algorithm = build_algorithm(
        name,
        hparams,
        tuple(saved["model_input_shape"]),
        saved["model_num_classes"],
        saved["model_num_domains"],
    )
    return algorithm, restore(algorithm, saved["model_dict"])


def _traced(algorithm: Any, shape: tuple[int, ...]) -> Trained:
    featurizer, head = network_and_head(algorithm, shape)
    return Trained(featurizer, head, shape)


def _by_tracing(saved: Any) -> PossibleNetworks:
    """Rebuild the algorithm, and follow its `predict` in each state that it may have been in."""
    shape = tuple(saved["model_input_shape"])
    algorithm, added = _restored(saved)
    unsaved = unsaved_state(algorithm)
    flags = [attribute for attribute in unsaved if switches.is_switch(attribute.get(algorithm))]
    guessed = [attribute for attribute in unsaved if attribute not in flags]
    guessed += [attribute for attribute in read_by_predict(algorithm) if attribute in added]
    settings = switches.distinct_settings(algorithm, flags, shape) if flags else [{}]
    if len(settings) == 1 and not guessed:
        switches.apply(settings[0], algorithm)
        return PossibleNetworks([_traced(algorithm, shape)])
    networks = []
    outcome = "Its predict fails without that."
    for setting in settings:
        algorithm, _ = _restored(saved)  # A network may hold its algorithm, and so its setting.
        switches.apply(setting, algorithm)
        try:
            networks.append(_traced(algorithm, shape))
        except UserError as error:
            outcome = str(error)
        except (LookupError, TypeError, AttributeError, RuntimeError):
            continue
    in_doubt = tuple(map(str, [*flags, *guessed]))
    if not networks:
        raise switches.unsaved_state_error(saved["args"]["algorithm"], in_doubt, outcome)
    return PossibleNetworks(networks, in_doubt)


def networks_in(saved: Any, path: Path) -> PossibleNetworks:
    """Give the network that the algorithm of the checkpoint `saved`, from `path`, predicts with."""
    name, state = _algorithm_of(saved), saved["model_dict"]
    if not state.get("head_fitted", True):
        raise UserError(f"{path} holds no head, since {name} is no linear layer.")
    is_plain_erm = name == "ERM" and all(key.startswith(_MODULES_OF_ERM) for key in state)
    try:
        if is_plain_erm or "head_fitted" in state:
            return PossibleNetworks([_as_erm(saved)], is_traced=False)
        with CudaOnCpu():
            return _by_tracing(saved)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path} does not hold a featurizer and a linear head as {name}'s does: {reason}"
        ) from error
