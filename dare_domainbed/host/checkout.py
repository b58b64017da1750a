"""Finding the user's DomainBed checkout."""

import importlib.util
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

import _dare_domainbed_hook as hook

from dare_domainbed import plugins
from dare_domainbed.data import image_folders
from dare_domainbed.errors import UserError
from dare_domainbed.host.registration import foreign_layout

URL = "https://github.com/facebookresearch/DomainBed"


def clone_command() -> str:
    return shlex.join(["git", "clone", URL, str(hook.configured_checkout())])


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
    return Path(next(iter(spec.submodule_search_locations))).absolute().parent


def require_upstream_layout() -> None:
    if reason := foreign_layout(root() / "domainbed"):
        raise UserError(reason)


@cache
def commit() -> str | None:
    """Give the checkout's commit, with `+edits` if tracked files differ from it."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root()), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        edited = git("status", "--porcelain", "--untracked-files=no")
        return git("rev-parse", "HEAD")[:12] + ("+edits" if edited else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def worker_environment() -> dict[str, str]:
    """Give the variables that make a child process use this checkout, plugin and own data."""
    paths = [str(root()), *plugins.declared_folders()]
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    own = {name: str(folder) for name, folder in image_folders.declared().items()}
    return {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "DARE_DOMAINBED_AUTOLOAD": "1",
        plugins.VARIABLE: ",".join(plugins.names()),
        image_folders.VARIABLE: os.pathsep.join(f"{name}={path}" for name, path in own.items()),
    }
