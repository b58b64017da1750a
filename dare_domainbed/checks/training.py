"""Checks of the algorithms, their hparams, and the weights that they start from."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from dare_domainbed.checks.context import Preflight
from dare_domainbed.errors import UserError
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.backbones.pretrained import (
    has_pretrained_backbone,
    has_weights,
    needed,
    pretrained_featurizer,
)
from dare_domainbed.host.training import train_script
from dare_domainbed.networks.custom import is_custom, load_custom
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import Finding
from dare_domainbed.store.checkpoint_files import files_of
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import read_finished

_LARGE = (3, 224, 224)


def algorithms(context: Preflight) -> Iterator[Finding]:
    """Check each algorithm's name, and the hparams that it would get on each dataset."""
    for algorithm, dataset in product(context.algorithms, context.datasets):
        try:
            our_hparams.check_algorithm(algorithm)
            our_hparams.check_job(algorithm, context.overrides)
            defaults = our_hparams.default_hparams(algorithm, dataset)
            our_hparams.check_training({**defaults, **context.overrides})
        except UserError as error:
            yield Finding("error", str(error))


def variants(context: Preflight) -> Iterator[Finding]:
    """Check that the training script would treat each variant as it treats its parent."""
    for name, parent in context.variants.items():
        if train_script.singles_out(parent):
            yield Finding(
                "error",
                f"This DomainBed's train.py picks out {parent} by its name, so its variant {name} "
                "would differ in more than its hparams. Let it test the algorithm's class instead.",
            )


def _require_checkpoint(folder: Path, weights: str) -> None:
    if not (folder / CHECKPOINT).is_file():
        raise UserError(f"{folder} has no {CHECKPOINT}. Restore it, or move the folder away.")
    if weights == "last":
        return
    result = read_finished(folder)
    if result:
        files_of(result, weights)


def checkpoints(context: Preflight) -> Iterator[Finding]:
    """Check that each finished job has kept the weights that its heads are to stand on."""
    errors = []
    for folder, weights in product(context.awaiting_heads, context.weights):
        try:
            _require_checkpoint(folder, weights)
        except UserError as error:
            errors.append(error)
    if errors:
        text = f"{len(errors):,} finished job(s) cannot get their heads. {errors[0]}"
        yield Finding("error", text)


def _check_pretrained(hparams: Hparams, fetch: bool) -> Finding:
    """Say whether the weights of DomainBed's or timm's network are here. Refuse bad ones."""
    name = hparams.get("timm_backbone")
    source = timm_source(name) if name else None
    if source and not has_weights(source):
        raise UserError(
            f"timm has the architecture {name}, but no pretrained weights for it. Choose "
            f"another, or give your own as {name}=FILE."
        )
    if source and source.file:
        TimmFeaturizer(source, _LARGE, input_size=hparams.get("timm_input_size"))
    elif fetch:
        pretrained_featurizer(_LARGE, hparams)
    is_cached = needed(hparams)
    missing = [weights for weights in is_cached if not is_cached[weights]]
    if missing:
        return Finding(
            "warning",
            f"The weights of {' and '.join(missing)} are not cached, so jobs will download them, "
            "and fail on offline nodes. Run `dare-domainbed doctor` with --fetch_weights first.",
        )
    return Finding("ok", f"The weights of {' and '.join(is_cached)} are on this machine.")


def _check_network(network: str, hparams: Hparams, fetch: bool) -> Finding:
    try:
        if not is_custom(network):
            return _check_pretrained(hparams, fetch)
        load_custom(network)  # This also fetches it, for nodes that are offline.
    except UserError as error:
        return Finding("error", str(error))
    return Finding("ok", f"The backbone {network} loads.")


def weights(context: Preflight, fetch: bool = False) -> list[Finding]:
    """Check the pretrained weights that the jobs start from. With `fetch`, download them first."""
    datasets = context.datasets
    if not datasets and (context.networks or fetch):
        datasets = ["PACS"]  # The weights in question are then those for large images.
    findings = []
    for dataset, network in product(datasets, context.networks or [""]):
        hparams = {**our_hparams.default_hparams("ERM", dataset), **context.overrides}
        if network:
            hparams["timm_backbone"] = network
        if has_pretrained_backbone(dataset, hparams):
            findings.append(_check_network(network, hparams, fetch))
    return list(dict.fromkeys(findings))
