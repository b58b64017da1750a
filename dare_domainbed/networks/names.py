"""The name of a backbone, where that holds a path."""

from pathlib import Path

import timm

from dare_domainbed.data.digests import files_digest
from dare_domainbed.files import json_digest
from dare_domainbed.networks.custom import HF, is_custom
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.toml_files import resolve_path


def absolute_name(name: str, start: Path = Path()) -> str:
    """Give a name that means the same in any folder. A relative path begins at `start`."""
    if is_custom(name):
        local = name.startswith(HF) and resolve_path(name.removeprefix(HF), start)
        return f"{HF}{local}" if local and local.is_dir() else name
    architecture, equals, file = name.partition("=")
    if equals and "/" not in architecture:
        return f"{architecture}={resolve_path(file, start)}"
    local = resolve_path(name, start)
    # A folder of results may well be named after a model.
    is_meant = (local / "config.json").exists() or local.is_file() or not timm.is_model(name)
    return str(local) if local.exists() and is_meant else name


def local_weights_digest(name: str) -> str:
    """Give nothing for a network whose weights are not a timm file on this machine."""
    if not name or is_custom(name) or not (source := timm_source(name)).file:
        return ""
    content = files_digest([(str(source.file), 0)]).hex()
    return json_digest([content, source.architecture, source.statistics, source.arguments])
