"""The trials and held-out sets for sources that no job trains: pretrained networks, and files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.notices import some
from dare_domainbed.pipeline import finished
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store.job import Hparams, env_numbers
from dare_domainbed.store.search import Grid


def _stored_spelling(backbone: str, sweep: Path) -> str:
    """Give the name by which the sweep's heads know this backbone, if that is a relative path."""
    if "/" not in backbone:
        return backbone
    names = {one.job.overrides.get("timm_backbone") for one in finished.jobs_in(sweep)}
    relative = sorted(filter(None, names - {backbone}))
    return next((name for name in relative if absolute_name(name) == backbone), backbone)


@dataclass(frozen=True)
class SplitPlan:
    """What a spec or the flags say of the splits."""

    n_trials: int
    pairs: bool
    test_envs: Sequence[int | str] = ()
    holdout_fraction: float = DEFAULT_HOLDOUT

    def envs_of(self, dataset: str) -> tuple[int, list[int]]:
        """Give the number of domains, and those that are asked for, if not all."""
        count = declarations.n_environments(dataset)
        names = declarations.environments(dataset) or list(map(str, range(count)))
        return count, env_numbers(self.test_envs, names, dataset)

    def on_network(self, dataset: str, backbone: str, overrides: Hparams, sweep: Path) -> Grid:
        count, envs = self.envs_of(dataset)
        kept = {
            k: v for k, v in overrides.items() if k != "timm_input_size" or not is_custom(backbone)
        }
        overrides = {**kept, "timm_backbone": _stored_spelling(backbone, sweep)}
        return Grid(
            dataset,
            count,
            overrides,
            self.n_trials,
            self.pairs,
            self.holdout_fraction,
            envs,
            network=backbone,
        )

    def on_file(self, source: FileSource) -> Grid:
        if not self.test_envs:
            source.require_known_network("--test_envs")
        names, unseen = source.features.domain_names, source.unseen_envs()
        envs = env_numbers(self.test_envs, names, source.dataset) or unseen
        if not envs or not set(envs) <= set(unseen):
            seen = some(names[env] for env in source.seen_domains)
            raise UserError(
                f"The network behind {source.description} was trained on {seen}. Hold out others."
            )
        if int(np.bincount(source.features.domain).min() * self.holdout_fraction) < 1:
            raise UserError(
                f"In {source.description}, a domain is too small for this holdout_fraction."
            )
        rest = self.n_trials, self.pairs and not source.seen_domains, self.holdout_fraction
        return Grid(source.dataset, len(names), {}, *rest, envs, source.description, source.columns)


def check_input_size(backbones: Sequence[str], overrides: Hparams) -> None:
    if "timm_input_size" in overrides and backbones and all(map(is_custom, backbones)):
        raise UserError(f"{backbones[0]} has its own preprocessing, so remove timm_input_size.")


def check_stems(files: Sequence[Path]) -> None:
    by_stem: dict[str, Path] = {}
    for file in files:
        if (other := by_stem.setdefault(file.stem, file)) != file:
            raise UserError(
                f"{other} and {file} would both be the dataset {file.stem}. Rename one."
            )
