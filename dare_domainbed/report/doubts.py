"""Warnings about the jobs behind a board's cells."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from dare_domainbed.files import file_digest
from dare_domainbed.notices import some, warn
from dare_domainbed.report.leaderboard import Board, Choice
from dare_domainbed.store.records import RESULTS


def _doubts(choice: Choice, digest: Callable[[Path], str]) -> Iterator[str]:
    result, source = choice.result, choice.result.last.source
    if not choice.record.fit.converged:
        yield "did not converge"
    if result.last.saw_recent_inputs:
        yield "saw only the last batches and not every row, which understates them (run them anew)"
    if source and not source.matches_its_job:
        yield "come from data or weights that changed after training"
    if source and (result.last.hparams or {}).get("class_balanced") and not source.class_balanced:
        yield "ignored class_balanced, as release 1's did (`fit-heads` fits them anew)"
    if (
        source
        and source.fine_tuned
        and source.sha256
        and (file := source.find_checkpoint(result.folder))
    ):
        # A copy has new times too, so they only say which files are worth hashing.
        touched = file.stat().st_ctime >= (result.folder / RESULTS).stat().st_mtime
        with suppress(OSError):
            if touched and digest(file) != source.sha256:
                yield "are older than their backbone (`fit-heads` fits them anew)"


def warn_of_doubtful_cells(boards: Sequence[Board]) -> None:
    doubtful: dict[str, set[Path]] = defaultdict(set)
    of_data: dict[str, None] = {}
    diverged, digest = {}, cache(file_digest)
    for board in boards:
        for row in board.rows:
            for column, cell in zip(board.columns, row.cells, strict=True):
                for choice in cell.choices.values():
                    for doubt in _doubts(choice, digest):
                        doubtful[doubt].add(choice.result.folder)
                    of_data.update(dict.fromkeys(choice.record.inputs.warnings))
                    of_fits = choice.record.fit.warnings
                    of_data.update(dict.fromkeys(f"{board.dataset}: {text}" for text in of_fits))
                    if choice.result.has_diverged():
                        diverged[f"{row.label} on {board.dataset} {column}"] = choice.result.folder
    for text in of_data:
        warn(text)
    for doubt, folders in doubtful.items():
        warn(f"{len(folders)} selected head(s) {doubt}, such as {min(folders)}.")
    if diverged:
        warn(f"A backbone diverged behind {some(diverged)}. See {min(diverged.values())}.")
