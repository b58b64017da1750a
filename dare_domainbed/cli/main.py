"""The `dare-domainbed` command."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from dare_domainbed import __version__
from dare_domainbed.errors import UserError
from dare_domainbed.garbage import uncollected
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import plain_warnings, suggest

COMMANDS = {
    "demo": "run the whole experiment on built-in data",
    "fit": "make one model from all of your labelled images or rows",
    "predict": "label new images or rows with a model",
    "launch": "run what is missing of a sweep",
    "status": "see how far a sweep is",
    "cancel": "stop a sweep's jobs",
    "fit-heads": "add heads to a finished sweep, a pretrained backbone or a features file",
    "export": "save a fitted head with its backbone",
    "collect": "print the leaderboard",
    "runs": "print every checkpoint of every job, or draw learning curves",
    "archive": "zip a sweep's records, spec and code for reviewers",
    "diagnose": "features or head: which is the bottleneck?",
    "doctor": "check the checkout, data, weights and Slurm",
}


def _import_quickly(name: str) -> ModuleType:
    """Keep the garbage collector off the libraries' objects, which saves a third of start-up."""
    if name not in sys.modules:
        with uncollected():
            importlib.import_module(name)
        gc.freeze()
    return sys.modules[name]


def _drop_unwritten_output() -> None:
    """On a full disk or a closed pipe, Python's own last flush would print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="dare-domainbed", description="DARE for DomainBed.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # Abbreviated flags would break whenever a release adds one.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # Only the command that runs pays for its imports.
            module = _import_quickly(f"dare_domainbed.cli.{name.replace('-', '_')}")
            module.add_flags(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Reports are UTF-8, in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with plain_warnings(), isolated():
            status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        _drop_unwritten_output()
        return 141
    except (UserError, OSError) as error:
        _drop_unwritten_output()
        print(f"error: {error}", file=sys.stderr)
        return 2
    except UnicodeEncodeError as error:
        print(
            f"error: {error.object!a} does not fit this locale. Set PYTHONUTF8=1.", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        suggest("Interrupted. Finished work is kept: run the command again to go on.")
        return 130
