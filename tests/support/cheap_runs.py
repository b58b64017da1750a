"""Runs made of shell commands, for testing the launcher without training anything."""

import os
from pathlib import Path

from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Stage
from dare_domainbed.cluster.status import survey


def stage(name, script=":"):
    """Like a training job, it appends a record, works, appends another and leaves a marker."""
    frame = (
        'mkdir -p "$0" && echo $$ >> "$0/starts" && echo first >> "$0/results" && '
        f'{{ {script}; }} && echo last >> "$0/results" && touch "$0/done"'
    )
    return Stage(["sh", "-c", frame, name], [f"{name}/done"], f"{name}/results")


def runs(count, script=":", prefix="run"):
    return [
        Run(f"{prefix}{n}", f"{prefix} {n}", [stage(f"{prefix}{n}", script)]) for n in range(count)
    ]


def saving_run(script):
    """Its script can `save N`, and finds the number of its attempt in $n."""
    tools = 'n=$(wc -l < run/starts); save() { mkdir -p run/saves; touch "run/saves/step$1.pt"; }'
    one = stage("run", f"{tools}; {script}")
    one.saves, one.resumes = "run/saves", True
    return [Run("run", "run", [one])]


UNTIL_GO = "until [ -e go ]; do sleep 0.1; done"


def launch(sweep, some_runs, options, **more):
    return control.launch(Ledger(sweep), some_runs, Context(str(sweep), {}), options, **more)


def states(sweep):
    ledger = Ledger(sweep)
    return {state: n for state, n in survey(ledger, ledger.plan()).counts().items() if n}


def starts(sweep, name):
    path = sweep / name / "starts"
    return list(map(int, path.read_text().split())) if path.exists() else []


def assert_whole(sweep, some_runs):
    assert states(sweep) == {"done": len(some_runs)}
    for run in some_runs:
        for one in run.stages:
            assert (sweep / one.appends_to).read_text() == "first\nlast\n"


def is_running(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False
