"""DomainBed's own scripts. Most tests run them in this process, which saves the imports."""

import io
import json
import re
import runpy
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from dare_domainbed.host import checkout, modules


def script(name, *words):
    """Give the script's globals, and what it printed."""
    modules.load("datasets")
    out = io.StringIO()
    argv = mock.patch.object(sys, "argv", [name, *map(str, words)])
    with argv, redirect_stdout(out), redirect_stderr(io.StringIO()):
        sys.modules.pop(f"domainbed.scripts.{name}", None)
        return runpy.run_module(f"domainbed.scripts.{name}", run_name="__main__"), out.getvalue()


def train(folder, algorithm="ERM", dataset="DebugDigits", hparams=None, **flags):
    words = ["--output_dir", folder, "--algorithm", algorithm, "--dataset", dataset]
    words += ["--hparams", json.dumps(hparams)] if hparams else []
    for name, value in {"steps": 3, **flags}.items():
        words += [f"--{name}", *(value if isinstance(value, list) else [value])]
    return script("train", *words)[0]


def sweep(
    folder, dataset="DebugDigits", draws=(0,), pairs=False, steps=3, data_dir=".", hparams=None
):
    """Run the ERM jobs of one trial that the stock sweep makes."""
    module = modules.load("scripts.sweep")
    overrides = json.dumps(hparams) if hparams else None
    for args in module.make_args_list(
        *(1, [dataset], ["ERM"], draws[0], draws[-1] + 1, steps, str(data_dir)),
        *("domain_generalization", 0.2, not pairs, overrides),
    ):
        script("train", *shlex.split(module.Job(args, str(folder)).command_str)[3:])


def parse_tables(text):
    """Read the stock collector's output as (rule title, dataset, algorithm) -> cells."""
    cells = {}
    for block in text.split("-------- Dataset: ")[1:]:
        heading, _, *lines = block.split("\n\n")[0].splitlines()
        dataset, rule = heading.split(", model selection method: ")
        for line in lines:
            name, *values = re.split(r"\s{2,}", line.strip())
            cells[rule, dataset, name] = values
    return cells


def collect(folder):
    return parse_tables(script("collect_results", "--input_dir", folder)[1])


def checkout_files():
    files = (checkout.root() / "domainbed").rglob("*.*")
    return {file: file.stat().st_mtime_ns for file in files if "__pycache__" not in file.parts}
