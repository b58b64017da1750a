"""Checks of the algorithms, their hparams, and the weights that they start from."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from dare_domainbed.checks.context import Preflight
from dare_domainbed.data import digits
from dare_domainbed.errors import UserError
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.backbones.cuda_on_cpu import CudaOnCpu
from dare_domainbed.host.backbones.pretrained import (
    has_pretrained_backbone,
    has_weights,
    needed,
    pretrained_featurizer,
)
from dare_domainbed.host.backbones.tracing import network_and_head
from dare_domainbed.host.backbones.trained import build_algorithm
from dare_domainbed.networks.custom import is_custom, load_custom
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import Finding, some
from dare_domainbed.store.checkpoint_files import files_of
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import read_finished

_LARGE = (3, 224, 224)


def algorithms(needs: Preflight) -> Iterator[Finding]:
    for algorithm, dataset in product(needs.algorithms, needs.datasets):
        try:
            our_hparams.check_algorithm(algorithm)
            our_hparams.check_job(algorithm, needs.overrides)
            defaults = our_hparams.default_hparams(algorithm, dataset)
            our_hparams.check_training({**defaults, **needs.overrides})
        except UserError as error:
            yield Finding("error", str(error))


def backbones(needs: Preflight) -> Iterator[Finding]:
    """Trace each algorithm on the digits' small network, so that none trains for heads in vain."""
    own = {k: v for k, v in needs.overrides.items() if k not in our_hparams.FOR_EVERY_ALGORITHM}
    for name in (name for name in needs.backbones if name != "ERM"):
        hparams = {**our_hparams.default_hparams(name, "DebugDigits"), **own}
        try:
            algorithm = build_algorithm(name, hparams, digits.INPUT_SHAPE, digits.N_CLASSES, 3)
            with CudaOnCpu():
                network_and_head(algorithm, digits.INPUT_SHAPE)
        except UserError as error:
            yield Finding("error", str(error))


def _lacking(folder: Path, kinds: Sequence[str]) -> Iterator[str]:
    result = read_finished(folder) if set(kinds) != {"last"} else None
    for weights in kinds:
        try:
            if result:
                files_of(result, weights)
        except UserError as error:
            yield str(error)


def checkpoints(needs: Preflight) -> Iterator[Finding]:
    if lacks := [
        lack for folder in needs.awaiting_heads for lack in _lacking(folder, needs.weights)
    ]:
        yield Finding("error", f"{len(lacks):,} finished job(s) cannot get their heads. {lacks[0]}")
    elif bare := [folder for folder in needs.awaiting_heads if not (folder / CHECKPOINT).is_file()]:
        yield Finding(
            "error",
            f"Heads are missing on {len(bare):,} finished ERM job(s) with no {CHECKPOINT}: "
            f"{some(bare, 3)}. Restore the files, or move the folders away to train them again.",
        )


def _weights(dataset: str, network: str, needs: Preflight) -> Finding | None:
    chosen = {"timm_backbone": network} if network else {}
    hparams = {**our_hparams.default_hparams("ERM", dataset), **needs.overrides, **chosen}
    if not has_pretrained_backbone(dataset, hparams):
        return None
    try:
        name = hparams.get("timm_backbone")
        if is_custom(network):  # It is loaded once here, which also fetches it for offline nodes.
            load_custom(network)
            return Finding("ok", f"The backbone {network} loads.")
        if name and not has_weights(timm_source(name)):
            return Finding(
                "error",
                f"timm has the architecture {name}, but no pretrained weights for it. Choose "
                f"another, or give your own as {name}=FILE.",
            )
        if name and (source := timm_source(name)).file:
            TimmFeaturizer(source, _LARGE, input_size=hparams.get("timm_input_size"))
        elif needs.fetch_weights:
            pretrained_featurizer(_LARGE, hparams)
        wanted = needed(hparams)
    except UserError as error:
        return Finding("error", str(error))
    if missing := [name for name, cached in wanted.items() if not cached]:
        return Finding(
            "warning",
            f"The weights of {' and '.join(missing)} are not cached, so jobs will download them, "
            "and fail on offline nodes. Run `dare-domainbed doctor` with --fetch_weights first.",
        )
    return Finding("ok", f"The weights of {' and '.join(wanted)} are on this machine.")


def weights(needs: Preflight) -> Iterator[Finding]:
    # With no dataset named, the weights in question are those for large images.
    datasets = needs.datasets or (["PACS"] if needs.networks or needs.fetch_weights else [])
    pairs = product(datasets, needs.networks or [""])
    return filter(None, dict.fromkeys(_weights(dataset, name, needs) for dataset, name in pairs))
