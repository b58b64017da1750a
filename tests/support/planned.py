"""Taking a spec through its stages with no new process, which saves the imports of each."""

import io
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from dare_domainbed.host import modules
from dare_domainbed.host.patches.datasets import add_own_datasets
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec


def carry_out_in_this_process(spec):
    runs = plan(read_spec(spec)).runs
    add_own_datasets(modules.load("datasets"))
    for stage in (stage for run in runs for stage in run.stages):
        module, *arguments = stage.argv[stage.argv.index("-m") + 1 :]
        sys.modules.pop(module, None)
        argv = mock.patch.object(sys, "argv", [module, *arguments])
        with argv, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            runpy.run_module(module, run_name="__main__")
    return runs
