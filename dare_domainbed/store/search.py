"""How draws were dealt out over backbones."""

from collections.abc import Iterable

from dare_domainbed.store.results import JobResult


def one_draw_each(results: Iterable[JobResult]) -> set[int]:
    """Give the numbers of backbones under which each of these heads had one to itself."""
    counts = {
        (one.last.source.backbone_draws, one.job.hparams_seed) for one in results if one.last.source
    }
    shared = {count for count, draw in counts if draw >= (count or 0)}
    return {count for count, _ in counts if count and count not in shared}
