"""The name of a backbone, where that holds a path."""

from pathlib import Path

import timm

from dare_domainbed.data.digests import files_digest
from dare_domainbed.files import json_digest
from dare_domainbed.networks.custom import HF, is_custom
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.toml_files import resolve_path


def split_name(name: str) -> tuple[str, str]:
    """Split a name into its prefix (`hf:`, `ARCHITECTURE=` or none), and what may be a path."""
    if name.startswith(HF):
        return HF, name.removeprefix(HF)
    architecture, equals, file = name.partition("=")
    if equals and "/" not in architecture:
        return f"{architecture}=", file
    return "", name


def absolute_name(name: str, start: Path = Path()) -> str:
    """Give a name that means the same in any folder. A relative path begins at `start`."""
    prefix, place = split_name(name)
    if is_custom(name) and prefix != HF:
        return name
    local = resolve_path(place, start)
    if prefix == HF:
        return f"{HF}{local}" if local.is_dir() else name
    if prefix:
        return f"{prefix}{local}"
    if not local.exists():
        return name
    # A folder of results may well be named after a model.
    holds_weights = local.is_file() or (local / "config.json").exists()
    if timm.is_model(name) and not holds_weights:
        return name
    return str(local)


def local_weights_digest(name: str) -> str:
    """Hash the timm weights that `name` has on this machine. Give nothing if it names no file."""
    if not name or is_custom(name):
        return ""
    source = timm_source(name)
    if not source.file:
        return ""
    content = files_digest([(str(source.file), 0)]).hex()
    return json_digest([content, source.architecture, source.statistics, source.arguments])
