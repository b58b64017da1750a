"""The networks inside a job's model.pkl."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictors import Layer
from dare_domainbed.host import modules
from dare_domainbed.host.patches.networks import without_downloads
from dare_domainbed.networks.export import Description, ExportedModel
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.store.job import Job

# What DomainBed's networks did before they had these hparams.
BEFORE_2024 = {"vit": False, "dinov2": False, "resnet50_augmix": False, "freeze_bn": True}


@dataclass(frozen=True)
class Trained:
    """A network, cut into its featurizer and its linear head."""

    featurizer: Any
    head: Layer
    input_shape: tuple[int, ...]


def load_trained(path: Path, job: Job | None) -> Trained:
    """Refuse a checkpoint that is not of `job`, if one is given."""
    saved = load_checkpoint(path)
    try:
        state, shape = saved["model_dict"], tuple(saved["model_input_shape"])
        if not (theirs := Job.of_args(saved["args"])):
            raise LookupError("args")
        if job and (key := theirs.unlike(job)):
            raise UserError(
                f"{path} is another job's: its {key} is {theirs.as_args()[key]}, not "
                f"{job.as_args()[key]}. Restore the right file."
            )
        if not state.get("head_fitted", True):
            raise UserError(f"{path} holds no head, since {theirs.algorithm} is no linear layer.")
        hparams = {**BEFORE_2024, **saved["model_hparams"]}
        with without_downloads():
            featurizer = modules.load("networks").Featurizer(shape, hparams)
        prefix = "featurizer."
        featurizer.load_state_dict(
            {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}
        )
        own = "head_" if "head_weight" in state else "classifier."
        head = Layer(*(state[own + part].float().numpy() for part in ("weight", "bias")))
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        message = f"{path} does not hold a featurizer and a linear head as ERM's does: {reason}"
        raise UserError(message) from error
    return Trained(featurizer, head, shape)


def _kind_and_architecture(featurizer: Any) -> tuple[Any, str]:
    if isinstance(featurizer, TimmFeaturizer):
        return "timm", featurizer.network.pretrained_cfg["architecture"]
    if isinstance(featurizer, DigitsNetwork):
        return "digits", ""
    if type(featurizer).__name__ == "MNIST_CNN":
        return "mnist", ""
    if type(featurizer).__name__ == "ResNet":  # timm's ResNets take torchvision's weights.
        return "timm", "resnet18" if featurizer.n_outputs == 512 else "resnet50"
    raise UserError(f"DomainBed's {type(featurizer).__name__} network cannot be exported.")


@torch.no_grad()
def portable(trained: Trained, input_size: int | None, classes: list[str]) -> ExportedModel:
    """Copy the networks into a module that needs no DomainBed, and prove the copy."""
    original: Any = trained.featurizer.cpu()
    original.eval()
    shape: Any = trained.input_shape
    kind, architecture = _kind_and_architecture(original)
    arguments = original.source.arguments if isinstance(original, TimmFeaturizer) else {}
    model = ExportedModel(Description(kind, architecture, shape, input_size, classes, arguments))
    model.featurizer.load_state_dict({**model.featurizer.state_dict(), **original.state_dict()})
    model.head.weight.copy_(torch.from_numpy(trained.head.weight))
    model.head.bias.copy_(torch.from_numpy(trained.head.bias))
    probe = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    expected = original(probe)
    if not (model.featurizer(probe) - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UserError("This backbone cannot be exported: its copy gives other features.")
    return model
