"""What an archive states about its sweeps, in place of the machine that they ran on."""

import hashlib

import msgspec

FORMAT = 1
MANIFEST = "archive.json"


class DatasetFacts(msgspec.Struct, frozen=True):
    """What the author's checkout, or their own folder, said of a dataset."""

    domains: tuple[str, ...] | None
    default_steps: int | None


class Manifest(msgspec.Struct, kw_only=True):
    """The content of `archive.json`. A job is named by its folder in the archive."""

    format: int = FORMAT
    sweeps: list[str]
    """Their folders, in the order that decides which row has an algorithm's bare name."""
    datasets: dict[str, DatasetFacts]
    jobs_by_age: list[list[str]]
    """The jobs as they were written, those of one moment together. Labels can depend on that."""
    data_folders: dict[str, str]
    """A name for each job's data, wherever a dataset's name has stood for several folders."""
    outdated_heads: list[str]
    """The selected heads whose checkpoints had been replaced since they were fitted."""
    files: list[str] = []
    checksum: str = ""
    """A SHA-256 of the rest of the manifest and of the `files`. It is no signature."""

    def start_checksum(self) -> "hashlib._Hash":
        """Give a hash of the statements, to which each of the `files` is to be added in turn."""
        return hashlib.sha256(msgspec.json.encode(msgspec.structs.replace(self, checksum="")))
