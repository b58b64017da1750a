"""What an earlier release queued. tests/golden has whole tasks."""

import sys

from dare_domainbed.cluster import legacy, worker
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Stage

OLD = "dare_domainbed.pipeline.fitting.run"


def test_only_the_module_of_a_command_is_renamed():
    upgraded = legacy.upgrade_command([sys.executable, "-u", "-m", OLD, OLD])
    assert upgraded == [sys.executable, "-u", "-m", "dare_domainbed.probing.run", OLD]
    assert legacy.upgrade_command(["echo", OLD, "-m"]) == ["echo", OLD, "-m"]


def test_plugins_that_were_queued_under_the_old_variable_reach_the_command(tmp_path):
    run = Run("a", "a", [Stage(["sh", "-c", "echo $DARE_DOMAINBED_PLUGINS > done"], ["done"])])
    ledger, context = Ledger(tmp_path), Context(str(tmp_path), {"DARE_DOMAINBED_HEADS": "mine"})
    assert worker.execute(ledger, ledger.new_submission("slurm", [[run]], context), run, bool)
    assert (tmp_path / "done").read_text() == "mine\n"
