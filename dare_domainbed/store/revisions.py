"""The revision of each user's head that was last asked for in a sweep."""

from pathlib import Path

from dare_domainbed.files import STATE_FOLDER, write_text


def record(sweep: Path, head: str, revision: str) -> None:
    if revision:
        write_text(sweep / STATE_FOLDER / "revisions" / head, revision)


def of_sweep(sweep: Path) -> dict[str, str]:
    files = (sweep / STATE_FOLDER / "revisions").glob("[!.]*")
    return {file.name: file.read_text("utf-8") for file in files}
