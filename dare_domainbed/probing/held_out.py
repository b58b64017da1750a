"""Choosing the domains to hold out, for features whose network may have seen some of them."""

from collections.abc import Sequence

from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.notices import abridged
from dare_domainbed.store.job import env_numbers


def held_out_domains(source: FeatureSource, wanted: Sequence[int | str], dataset: str) -> list[int]:
    """Give the numbers of the domains to hold out, each in turn.

    They are those that are `wanted`, by name or by number, or else all that the source's network
    has not seen. A domain that it has seen is refused. `dataset` names the data in errors.
    """
    names = source.features.domain_names
    seen = set(source.seen_domains)
    if wanted:
        chosen = env_numbers(wanted, names, dataset)
    else:
        chosen = [env for env in range(len(names)) if env not in seen]
    if not chosen or seen.intersection(chosen):
        trained_on = abridged(names[env] for env in sorted(seen))
        raise UserError(
            f"The network behind {source.description} was trained on {trained_on}. Hold out others."
        )
    return chosen
