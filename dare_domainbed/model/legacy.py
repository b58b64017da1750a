"""What the model files of earlier releases lack, as named facts."""

from collections.abc import Mapping
from dataclasses import dataclass

from dare_domainbed.store import checksums

_FIRST_WITH_SAVED_HF_NAMES = 4
_FIRST_WITH_CHECKSUM = 6


@dataclass(frozen=True)
class ModelFileFacts:
    """How a model file must be read."""

    has_checksum: bool
    hf_tensors_named_as_saved: bool
    """Otherwise they are named as they were in memory, which differs between versions."""


def facts_of(metadata: Mapping[str, str]) -> ModelFileFacts:
    """Give the facts of a file of any format, from its metadata."""
    version = int(metadata["format"])
    return ModelFileFacts(
        # Damage to the version itself must not turn the check off.
        has_checksum=version >= _FIRST_WITH_CHECKSUM or checksums.KEY in metadata,
        hf_tensors_named_as_saved=version >= _FIRST_WITH_SAVED_HF_NAMES,
    )
