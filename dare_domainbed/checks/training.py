"""Checks of the algorithms, their hparams, and the weights that they start from."""

from collections.abc import Iterator
from itertools import product

from dare_domainbed.checks.needs import Needs
from dare_domainbed.errors import UserError
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.weights import has_pretrained_backbone, needed, pretrained_featurizer
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import Finding, some
from dare_domainbed.store.records import CHECKPOINT

_LARGE = (3, 224, 224)


def algorithms(needs: Needs) -> Iterator[Finding]:
    for algorithm, dataset in product(needs.algorithms, needs.datasets):
        try:
            our_hparams.check_algorithm(algorithm)
            our_hparams.check_job(algorithm, needs.overrides)
            defaults = our_hparams.default_hparams(algorithm, dataset)
            our_hparams.check_training({**defaults, **needs.overrides})
        except UserError as error:
            yield Finding("error", str(error))


def checkpoints(needs: Needs) -> Iterator[Finding]:
    if bare := [folder for folder in needs.backbones if not (folder / CHECKPOINT).is_file()]:
        yield Finding(
            "error",
            f"Heads are missing on {len(bare):,} finished ERM job(s) with no {CHECKPOINT}: "
            f"{some(bare, 3)}. Restore the files, or move the folders away to train them again.",
        )


def _weights(dataset: str, needs: Needs) -> Finding | None:
    hparams = {**our_hparams.default_hparams("ERM", dataset), **needs.overrides}
    if not has_pretrained_backbone(dataset, hparams):
        return None
    try:
        name = hparams.get("timm_backbone")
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


def weights(needs: Needs) -> Iterator[Finding]:
    # With no dataset named, the weights in question are those for large images.
    names = needs.datasets or (["PACS"] if needs.overrides or needs.fetch_weights else [])
    return filter(None, dict.fromkeys(_weights(name, needs) for name in names))
