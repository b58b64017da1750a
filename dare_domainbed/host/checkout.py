"""Finding the user's DomainBed checkout."""

import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

import _dare_domainbed_hook as hook

from dare_domainbed import plugins
from dare_domainbed.data import image_folders
from dare_domainbed.errors import UserError
from dare_domainbed.host.registration import foreign_layout

URL = "https://github.com/facebookresearch/DomainBed"


def clone_command() -> str:
    return shlex.join(["git", "clone", URL, str(hook.configured_checkout())])


def _refuse_second_checkout(found: Path) -> None:
    """Refuse if DOMAINBED_DIR has chosen the imported checkout, and now names another."""
    wanted = Path(hook.configured_checkout())
    is_by_variable = str(found) in hook.found_by_variable
    if is_by_variable and (wanted / "domainbed" / "lib").is_dir() and not wanted.samefile(found):
        raise UserError(
            f"DOMAINBED_DIR is now {wanted}, but this process has imported the DomainBed in "
            f"{found}. Start Python again to use the other."
        )


def root() -> Path:
    """Give the folder that holds the `domainbed` package."""
    # Our own commands need the plugin, also where its automatic loading is turned off.
    hook.install()
    spec = importlib.util.find_spec("domainbed")
    if spec is None or not spec.submodule_search_locations:
        raise UserError(
            f"DomainBed was not found: it is not importable, and not in "
            f"{hook.configured_checkout()}. Set DOMAINBED_DIR to the folder that holds its "
            f"`domainbed` package, or get it with: {clone_command()}"
        )
    found = Path(next(iter(spec.submodule_search_locations))).absolute().parent
    _refuse_second_checkout(found)
    return found


def require_upstream_layout() -> None:
    """Refuse a checkout that is missing, or that the plugin cannot extend."""
    reason = foreign_layout(root() / "domainbed")
    if reason:
        raise UserError(reason)


@plugins.cached_in_call
def commit() -> str | None:
    """Give the checkout's commit, with `+edits` if tracked files differ from it."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root()), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        edited = git("status", "--porcelain", "--untracked-files=no")
        head = git("rev-parse", "HEAD")[:12]
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{head}+edits" if edited else head


def worker_environment() -> dict[str, str]:
    """Give the variables that make a child process use this checkout, plugin and own data."""
    paths = [str(root()), *plugins.declared_folders()]
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    datasets = [f"{name}={folder}" for name, folder in image_folders.declared().items()]
    return {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "DARE_DOMAINBED_AUTOLOAD": "1",
        plugins.VARIABLE: ",".join(plugins.names()),
        image_folders.VARIABLE: os.pathsep.join(datasets),
    }
