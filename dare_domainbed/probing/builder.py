"""Building requests. The flags of `fit-heads` and the keys of a spec both come through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from dare_domainbed.data.columns import Columns
from dare_domainbed.errors import UserError
from dare_domainbed.host import code_names
from dare_domainbed.host.hparams import check_hparams
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.probing.request import OnFile, OnJob, OnPretrained, Request, SplitPlan
from dare_domainbed.probing.search import HeadRow, Search
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.results import jobs_in

BACKBONE_STEPS = ("last", "selected")


def weights_of(backbone_step: str, average_weights: bool) -> list[str]:
    """Give which of a job's weights get heads."""
    if average_weights:
        return [backbone_step, "averaged"]
    return [backbone_step]


@dataclass
class RequestBuilder:
    """Makes the requests for one search, whose heads go into the folder `sweep`."""

    sweep: Path
    search: Search

    @classmethod
    def for_rows(
        cls,
        sweep: Path,
        rows: Sequence[HeadRow],
        n_hparams: int,
        augmented_passes: int,
        keep_features: bool,
    ) -> "RequestBuilder":
        """Make a builder whose rows have the revisions by which the sweep knows their code."""
        named_rows = []
        for row in rows:
            revision = code_names.revision_in(sweep, row.head)
            named_rows.append(msgspec.structs.replace(row, revision=revision))
        search = Search(
            named_rows,
            n_hparams,
            augmented_passes=augmented_passes,
            keep_features=keep_features,
        )
        return cls(sweep, search)

    def on_files(self, paths: Sequence[Path], columns: Columns, split: SplitPlan) -> list[Request]:
        """Give a request for each features file."""
        by_dataset: dict[str, Path] = {}
        for path in paths:
            first = by_dataset.setdefault(path.stem, path)
            if first != path:
                raise UserError(
                    f"{first} and {path} would both be the dataset {path.stem}. Rename one."
                )
        requests = []
        for path in by_dataset.values():
            source = OnFile(str(path.absolute()), columns, split)
            requests.append(Request(str(self.sweep), self.search, source))
        return requests

    def on_pretrained(
        self,
        datasets: Sequence[str],
        networks: Sequence[str],
        overrides: Hparams,
        split: SplitPlan,
        data_dir: Path | None,
    ) -> list[Request]:
        """Give a request for each dataset and network. The `networks` have absolute paths."""
        check_hparams(overrides)
        if "timm_input_size" in overrides and networks and all(map(is_custom, networks)):
            raise UserError(f"{networks[0]} has its own preprocessing, so remove timm_input_size.")
        requests = []
        for dataset in dict.fromkeys(datasets):
            for network in dict.fromkeys(networks):
                hparams = {**overrides, "timm_backbone": self._stored_name(network)}
                if is_custom(network):
                    hparams.pop("timm_input_size", None)
                source = OnPretrained(dataset, network, hparams, split)
                requests.append(Request(str(self.sweep), self.search, source, _as_text(data_dir)))
        return requests

    def on_job(
        self,
        dataset: str,
        folder: Path,
        weights: Sequence[str],
        backbone_seeds: list[int] | int,
        data_dir: Path | None,
        folder_keys: tuple[str, ...] = (),
        also_in: Sequence[Path] = (),
    ) -> list[Request]:
        """Give a request for each of these `weights` of the training job in `folder`."""
        search = self.search_over(backbone_seeds)
        other_sweeps = [str(sweep) for sweep in also_in]
        requests = []
        for kind in weights:
            source = OnJob(dataset, str(folder), kind, folder_keys)
            request = Request(str(self.sweep), search, source, _as_text(data_dir), other_sweeps)
            requests.append(request)
        return requests

    def search_over(self, backbone_seeds: list[int] | int) -> Search:
        """Give the search with its draws dealt out over these backbones."""
        return msgspec.structs.replace(self.search, backbone_seeds=backbone_seeds)

    def _stored_name(self, network: str) -> str:
        """Give the name by which the sweep's heads know a network, which may be a relative path."""
        if "/" not in network:
            return network
        stored = {result.job.overrides.get("timm_backbone") for result in jobs_in(self.sweep)}
        for name in sorted(map(str, stored - {network, None})):
            if absolute_name(name) == network:
                return name
        return network


def _as_text(folder: Path | None) -> str | None:
    return str(folder.absolute()) if folder else None
