"""Running our command line, in this process or in a fresh one."""

import csv
import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.cli.main import main

REPOSITORY = Path(__file__).parents[2]


@dataclass
class Result:
    status: int
    out: str
    err: str


def cli(*words, status=0):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
    assert code == status, out.getvalue() + err.getvalue()
    return Result(code, out.getvalue(), err.getvalue())


def refusal(*words):
    return cli(*words, status=2).err


def python(*words, status=0, executable=sys.executable, **options):
    command = [executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return Result(done.returncode, done.stdout, done.stderr)


def start(*words, **options):
    return subprocess.Popen([sys.executable, *map(str, words)], **options)


def table(*words):
    return list(csv.DictReader(io.StringIO(cli(*words, "--format", "csv").out)))


def leaderboard(*folders, rule="train_domain", flags=()):
    """Give (algorithm, test env) -> mean, or None for an empty cell."""
    rows = table("collect", "--input_dir", *folders, "--selection", rule, *flags)
    return {(r["algorithm"], r["test_env"]): float(r["mean"]) if r["mean"] else None for r in rows}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.1)
    return result


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def records(folder):
    """Give every record of a sweep by job, less what depends on place and time."""
    found = {}
    for path in folder.glob("*/results.jsonl"):
        lines = list(map(json.loads, path.read_text().splitlines()))
        for line in lines:
            del line["args"]["output_dir"], line["args"]["data_dir"]
            line.pop("step_time", None)
            line.pop("data_wait_share", None)
            line.get("source", {}).pop("checkpoint", None)
            for key in ("sha256", "origin"):  # A checkpoint holds its own output_dir.
                line.get("source", {}).pop(key, None)
        job = json.dumps(lines[0]["args"], sort_keys=True)
        assert job not in found, f"{job} is there twice."
        found[job] = lines
    return found
