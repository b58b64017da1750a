"""The source that a job, a backbone's name or a head's record stands for."""

import os
import re
from dataclasses import replace
from pathlib import Path

import torch

from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.sources.averaged import AveragedSource
from dare_domainbed.sources.checkpoint import CheckpointSource, SelectedSource
from dare_domainbed.sources.custom import CustomSource
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.head_folders import HEAD_FILE
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.results import JobResult, read_finished

_DIGEST_LENGTH = 64
OF_A_JOB = {
    source_class.weights: source_class
    for source_class in (CheckpointSource, SelectedSource, AveragedSource)
}


def pretrained(
    dataset: str,
    overrides: Hparams,
    data_dir: Path | None,
    cache: FeatureCache,
    place: str = "",
    device: torch.device = CPU,
) -> PretrainedSource:
    source_class = (
        CustomSource if is_custom(overrides.get("timm_backbone") or "") else PretrainedSource
    )
    return source_class(dataset, overrides, data_dir, cache, place, device)


def _place_of_network(head: JobResult, moved_to: Path | None) -> str:
    """A stored path may be relative. Then look here, and in each folder above the head."""
    assert head.last.source
    if not (name := head.last.source.checkpoint if "timm_backbone" in head.job.overrides else ""):
        return ""
    if moved_to:
        return absolute_name(re.sub(r"^(hf:|[^/=]+=)?.*", r"\1", name, count=1) + str(moved_to))
    places = (absolute_name(name, start) for start in (Path(), *head.folder.parents))
    return next((one for one in places if os.path.exists(re.sub(r"^(hf:|[^/=]+=)", "", one))), name)


def network_behind(
    head: JobResult, data_dir: Path | None, moved_to: Path | None, device: torch.device
) -> NetworkSource:
    """Give the network that a stored head was fitted on, whose checkpoint may have moved."""
    provenance, job = head.last.source, head.job
    assert provenance is not None
    if provenance.weights == "none":
        raise UserError(
            f"This head was fitted on {provenance.checkpoint}, so there is no network to export. "
            f"Its layer is in {head.folder / HEAD_FILE}. `fit` makes a model from that file."
        )
    source: NetworkSource
    if not provenance.fine_tuned:
        place = _place_of_network(head, moved_to)
        source = pretrained(job.dataset, job.overrides, data_dir, FeatureCache(), place, device)
    elif not (file := moved_to or provenance.find_checkpoint(head.folder)) or not file.is_file():
        raise UserError(
            f"{moved_to or provenance.checkpoint} is not there. Name its place with --checkpoint."
        )
    elif provenance.weights != "averaged":
        source = CheckpointSource(head, data_dir, FeatureCache(), path=file, device=device)
    elif trained := read_finished(file.parent):
        source = AveragedSource(trained, data_dir, FeatureCache(), device=device)
    else:
        raise UserError(
            f"Averaged weights need their job's whole folder, which {file.parent} is not."
        )
    if isinstance(source, CustomSource) and not head.last.fit.rows:
        # Such a record knows only the function's own file.
        source.network = replace(source.network, code=source.network.code[:_DIGEST_LENGTH])
    # These two depend on more than one file: on the other checkpoints and the data, or on code.
    rebuilt = isinstance(source, AveragedSource | CustomSource)
    if source.weights_digest != provenance.sha256 or (
        rebuilt and source.digest != provenance.origin
    ):
        raise UserError(
            f"{source.description}, or its data, is no longer what the head was fitted on. Restore "
            "it, or fit the head again. For an hf: network, use the same version of transformers."
        )
    return source
