"""The `dare-domainbed` command."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from dare_domainbed import __version__
from dare_domainbed.errors import UserError
from dare_domainbed.notices import plain_warnings, suggest

_COMMANDS = {
    "demo": "run the whole experiment on built-in data",
    "launch": "run what is missing of a sweep",
    "status": "see how far a sweep is",
    "cancel": "stop a sweep's jobs",
    "fit-heads": "add heads to a finished ERM sweep, or to a pretrained backbone",
    "export": "save a fitted head with its backbone",
    "collect": "print the leaderboard",
    "diagnose": "features or head: which is the bottleneck?",
    "doctor": "check the checkout, data, weights and Slurm",
}


def _import_quickly(name: str) -> ModuleType:
    """Keep the garbage collector off the libraries' objects, which saves a third of start-up."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="dare-domainbed", description="DARE for DomainBed.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        # Abbreviated flags would break whenever a release adds one.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # Only the command that runs pays for its imports.
            module = _import_quickly(f"dare_domainbed.cli.{name.replace('-', '_')}")
            module.add_flags(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        with plain_warnings():
            return args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        suggest("Interrupted. Finished work is kept: run the command again to go on.")
        return 130
