"""Copying records and a sweep's JSON notes with other text in the place of their paths."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from dare_domainbed.report.archives.paths import REMOVED
from dare_domainbed.store.parsing import decode
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import lines_of

_KEYS_OF_PROSE = ("warnings", "reason", "choice")
_KEYS_OF_NAMES = ("domains", "classes", "images")  # A class may be called /m/01yrx.
# It is no JSON either, so the archive's readers still say that a line was skipped.
_BROKEN_LINE = "(a broken line was here)"


class Rewriting(NamedTuple):
    """What to do to the two kinds of text."""

    value: Callable[[str], str]
    prose: Callable[[str], str]


def rewritten(content: Any, rewriting: Rewriting, key: str = "") -> Any:
    """Give decoded JSON, which stands under `key`, with each of its strings rewritten."""
    if key in _KEYS_OF_NAMES:
        return content
    if isinstance(content, dict):
        return {name: rewritten(value, rewriting, name) for name, value in content.items()}
    if isinstance(content, list):
        return [rewritten(value, rewriting, key) for value in content]
    if not isinstance(content, str):
        return content
    if key in _KEYS_OF_PROSE:
        return rewriting.prose(content)
    overrides = decode(content.encode(errors="replace")) if key == "hparams" else None
    if isinstance(overrides, dict):  # The value of --hparams is JSON inside JSON.
        changed = rewritten(overrides, rewriting)
        return content if changed == overrides else json.dumps(changed)
    return rewriting.value(content)


def _rewritten_record(record: dict[str, Any], rewriting: Rewriting) -> str:
    """Give a record's line. The places of its job and of its backbone keep the jobs' names."""
    args = record.get("args")
    source = record.get("source")
    own_folder = None
    checkpoint = None
    if isinstance(args, dict) and isinstance(args.get("output_dir"), str):
        own_folder = PurePath(args.pop("output_dir"))
    is_head = isinstance(source, dict) and isinstance(source.get("checkpoint"), str)
    if is_head and record["source"].get("fine_tuned", True):
        checkpoint = PurePath(record["source"].pop("checkpoint"))

    record = rewritten(record, rewriting)
    if own_folder:
        record["args"]["output_dir"] = f"{REMOVED}/{own_folder.name}"
    if checkpoint:  # Of two like backbones, a head finds its own by the name of the folder.
        record["source"]["checkpoint"] = f"{REMOVED}/{checkpoint.parent.name}/{checkpoint.name}"
    return json.dumps(record, sort_keys=True)


def rewritten_lines(job: Path, rewriting: Rewriting) -> Iterator[str]:
    """Give each line of a job's records. A broken one may hold half a path, so it is dropped."""
    for line in lines_of(job / RESULTS):
        record = decode(line)
        if not isinstance(record, dict):
            yield _BROKEN_LINE
            # A restart appends its first record to the half-written line that the kill left.
            record = decode(line[line.rfind(b'{"args"') :])
        if isinstance(record, dict):
            yield _rewritten_record(record, rewriting)
