"""The quick checks that come before any job starts, and the facts that a sweep records."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dare_domainbed.cluster import slurm
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.scheduler import SlurmUnreachable
from dare_domainbed.findings import Finding, enforce
from dare_domainbed.host import checkout, declarations
from dare_domainbed.host.data_checks import check_dataset

_FRESH_PROCESS = """
from domainbed import algorithms, datasets, hparams_registry
algorithms.get_algorithm_class("ERM-probe"), datasets.get_dataset_class("DebugDigits")
"""


def versions(*packages: str) -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in packages}
    return {"python": platform.python_version(), **found}


def checked_facts(
    datasets: Iterable[str], data_dir: Path | None, holdout_fraction: float = 0.2
) -> dict[str, Any]:
    """Refuse bad data. Else give what the leaderboard needs in order to warn of unlike runs."""
    reports = {name: check_dataset(name, data_dir, holdout_fraction) for name in datasets}
    enforce(finding for report in reports.values() for finding in report.findings)
    own = declarations.own_datasets()
    return {
        "commit": checkout.commit(),
        "versions": versions("dare-domainbed", "torch", "torchvision", "timm", "pillow"),
        "images": {name: r.listing.counts() for name, r in reports.items() if r.listing},
        "folders": {name: str(own[name]) for name in reports if name in own},
    }


def check_registration(environment: Mapping[str, str]) -> Finding:
    """Import DomainBed as a job will."""
    done = subprocess.run(
        [sys.executable, "-c", _FRESH_PROCESS],
        env={**os.environ, **environment},
        cwd=checkout.root(),
        capture_output=True,
        errors="replace",
    )
    if not done.returncode:
        return Finding("ok", "The plugin is registered in a fresh process.")
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    cause = " ".join([line for line in lines[:-1] if "could not extend" in line] + lines[-1:])
    return Finding(
        "error",
        f"A fresh process does not get DomainBed with the plugin ({cause}). Unset "
        "DARE_DOMAINBED_AUTOLOAD if it is 0; else install dare-domainbed again with pip, and "
        "whatever this message says is missing.",
    )


def check_slurm(sweep: Path, options: SlurmOptions) -> Finding:
    try:
        objection = slurm.objection(sweep, options)
    except SlurmUnreachable as error:
        return Finding("error", f"{error} Try on a login node, or pass --cluster local.")
    if objection:
        return Finding("error", f"Slurm would refuse the request ({objection}). Mend its options.")
    return Finding("ok", "Slurm answers, and would accept the request.")
