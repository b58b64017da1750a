"""Taking a spec through its stages with no new process, which saves the imports of each."""

import io
import runpy
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from dare_domainbed import launch
from dare_domainbed.checks import machine
from dare_domainbed.cluster import local
from dare_domainbed.host import modules
from dare_domainbed.host.patches.datasets import add_own_datasets
from dare_domainbed.sweep.backbone_step import record_choice
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec


def _run(stage):
    module, *arguments = stage.argv[stage.argv.index("-m") + 1 :]
    imported = {name: value for name, value in sys.modules.items() if name == module}
    sys.modules.pop(module, None)
    argv = mock.patch.object(sys, "argv", [module, *arguments])
    with argv, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        runpy.run_module(module, run_name="__main__")
    sys.modules.update(imported)


def carry_out_in_this_process(spec):
    """Run every stage, with no checks and no ledger."""
    parsed = read_spec(Path(spec))
    runs = plan(parsed).runs
    if parsed.step_choice:
        record_choice(parsed.output_dir, parsed.step_choice)
    add_own_datasets(modules.load("datasets"))
    for run in runs:
        for stage in run.stages:
            _run(stage)
    return runs


@contextmanager
def jobs_in_this_process():
    """Let local launches run their jobs here, less the check that starts Python again."""

    def run_pool(ledger, submission, *_):
        add_own_datasets(modules.load("datasets"))
        for task in submission.tasks:
            for run in task:
                for stage in run.stages:
                    if not ledger.is_finished(stage):
                        _run(stage)

    with (
        mock.patch.object(local, "run_pool", run_pool),
        mock.patch.object(machine, "registration", return_value=()),
    ):
        yield


def launch_in_this_process(spec, **options):
    with jobs_in_this_process():
        return launch(spec, cluster="local", **options)
