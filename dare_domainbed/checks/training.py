"""Checks of the algorithms, their hparams, and the weights that they start from."""

from collections.abc import Iterator
from itertools import product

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
from dare_domainbed.notices import Finding
from dare_domainbed.store.checkpoint_files import files_of
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import read_finished

_LARGE = (3, 224, 224)


def algorithms(context: Preflight) -> Iterator[Finding]:
    for algorithm, dataset in product(context.algorithms, context.datasets):
        try:
            our_hparams.check_algorithm(algorithm)
            our_hparams.check_job(algorithm, context.overrides)
            defaults = our_hparams.default_hparams(algorithm, dataset)
            our_hparams.check_training({**defaults, **context.overrides})
        except UserError as error:
            yield Finding("error", str(error))


def backbones(context: Preflight) -> Iterator[Finding]:
    """Trace each algorithm on the digits' small network, so that none trains for heads in vain."""
    own = {k: v for k, v in context.overrides.items() if k not in our_hparams.FOR_EVERY_ALGORITHM}
    for name in (name for name in context.backbones if name != "ERM"):
        hparams = {**our_hparams.default_hparams(name, "DebugDigits"), **own}
        try:
            algorithm = build_algorithm(name, hparams, digits.INPUT_SHAPE, digits.N_CLASSES, 3)
            with CudaOnCpu():
                network_and_head(algorithm, digits.INPUT_SHAPE)
        except UserError as error:
            yield Finding("error", str(error))


def checkpoints(context: Preflight) -> Iterator[Finding]:
    lacks = []
    for folder, weights in product(context.awaiting_heads, context.weights):
        try:
            if not (folder / CHECKPOINT).is_file():
                lacks.append(f"{folder} has no {CHECKPOINT}. Restore it, or move the folder away.")
            elif weights != "last" and (result := read_finished(folder)):
                files_of(result, weights)
        except UserError as error:
            lacks.append(str(error))
    if lacks:
        yield Finding("error", f"{len(lacks):,} finished job(s) cannot get their heads. {lacks[0]}")


def _weights(dataset: str, network: str, context: Preflight, fetch: bool) -> Finding | None:
    chosen = {"timm_backbone": network} if network else {}
    hparams = {**our_hparams.default_hparams("ERM", dataset), **context.overrides, **chosen}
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
        elif fetch:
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


def weights(context: Preflight, fetch: bool = False) -> Iterator[Finding]:
    # With no dataset named, the weights in question are those for large images.
    datasets = context.datasets or (["PACS"] if context.networks or fetch else [])
    pairs = product(datasets, context.networks or [""])
    return filter(
        None, dict.fromkeys(_weights(dataset, name, context, fetch) for dataset, name in pairs)
    )
