"""The source that a job, a backbone's name or a head's record stands for."""

import os
from pathlib import Path

import torch

from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name, split_name
from dare_domainbed.sources import finished, legacy
from dare_domainbed.sources.averaged import AveragedSource
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.custom import CustomSource
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.sources.recorded_plugins import RecordedPlugins
from dare_domainbed.sources.selected import SelectedSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.head_folders import HEAD_FILE
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.records import Provenance
from dare_domainbed.store.results import JobResult, read_finished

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
    """Give the source of the pretrained network that `overrides` names."""
    if is_custom(overrides.get("timm_backbone") or ""):
        return CustomSource(dataset, overrides, data_dir, cache, place, device)
    return PretrainedSource(dataset, overrides, data_dir, cache, place, device)


def _place_of_network(head: JobResult, name: str, moved_to: Path | None) -> str:
    """Give the name of a head's pretrained network, with any path in it made absolute."""
    if "timm_backbone" not in head.job.overrides or not name:
        return ""
    if moved_to:
        prefix, _ = split_name(name)
        return absolute_name(f"{prefix}{moved_to}")
    # A stored path may be relative. Then look here, and in each folder above the head.
    for start in (Path(), *head.folder.parents):
        located = absolute_name(name, start)
        _, place = split_name(located)
        if os.path.exists(place):
            return located
    return name


def _fine_tuned_behind(
    head: JobResult,
    provenance: Provenance,
    data_dir: Path | None,
    moved_to: Path | None,
    device: torch.device,
) -> CheckpointSource:
    """Give the checkpoint, or the mean of checkpoints, that a head was fitted on."""
    file = moved_to or provenance.find_checkpoint(head.folder)
    if not file or not file.is_file():
        raise UserError(
            f"{moved_to or provenance.checkpoint} is not there. Name its place with --checkpoint."
        )
    trained = read_finished(file.absolute().parent)
    if trained:  # The head may be in another folder than the launch that names its dataset.
        finished.declare_recorded_datasets([trained])
    # The backbone's launch has the code that trained. Its checkpoint or its sweep may have moved.
    recorded = Path(provenance.checkpoint).parent
    folders = [file.absolute().parent, head.folder.parent / recorded.name, recorded, head.folder]
    RecordedPlugins().load(head.last, folders)
    if provenance.weights != "averaged":
        return CheckpointSource(head, data_dir, FeatureCache(), path=file, device=device)
    if not trained:
        raise UserError(
            f"Averaged weights need their job's whole folder, which {file.parent} is not."
        )
    return AveragedSource(trained, data_dir, FeatureCache(), device=device)


def _is_unchanged(source: NetworkSource, provenance: Provenance) -> bool:
    """Say whether a source still has the network that a head's record names."""
    if source.weights_digest != provenance.sha256:
        return False
    # These depend on more than one file: on other checkpoints, on the data, or on code.
    is_guessed = isinstance(source, CheckpointSource) and source.possible.in_doubt
    if is_guessed or isinstance(source, AveragedSource | CustomSource):
        return source.digest == provenance.origin
    return True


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
    if provenance.fine_tuned:
        source = _fine_tuned_behind(head, provenance, data_dir, moved_to, device)
    else:
        place = _place_of_network(head, provenance.checkpoint, moved_to)
        source = pretrained(job.dataset, job.overrides, data_dir, FeatureCache(), place, device)
    if isinstance(source, CustomSource) and head.last.legacy.digests_one_file:
        legacy.hash_only_the_functions_file(source)
    if not _is_unchanged(source, provenance):
        raise UserError(
            f"{source.description}, or its data, is no longer what the head was fitted on. Restore "
            "it, or fit the head again. For an hf: network, use the same version of transformers."
        )
    return source
