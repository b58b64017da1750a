"""Checks of this machine: its libraries, GPUs, loader, checkout, plugins and Slurm."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from dare_domainbed import plugins
from dare_domainbed.checks.context import Preflight
from dare_domainbed.cluster import slurm
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.scheduler import SlurmUnreachable
from dare_domainbed.devices import gpu_fault
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.loading.budget import stated_limit
from dare_domainbed.loading.choice import asks_for_fast, require_opencv
from dare_domainbed.notices import Finding
from dare_domainbed.store.launches import versions

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "scikit-learn", "submitit")
_FRESH_PROCESS = """
import sys
from domainbed import algorithms, datasets, hparams_registry
datasets.get_dataset_class("DebugDigits")
for name in sys.argv[1:]:
    algorithms.get_algorithm_class(name)
"""
_SAME_DIGESTS = """
from dare_domainbed.host import code_names
for name, digest in {digests!r}.items():
    if code_names.digests_of(name).current != digest:
        sys.exit(name + " has another digest there")
"""


def libraries(context: Preflight) -> Iterator[Finding]:
    """Give the versions of Python and of the main libraries."""
    listed = [f"{name} {version}" for name, version in versions(*_LIBRARIES).items()]
    yield Finding("ok", f"{', '.join(listed)}.")


def gpu(context: Preflight) -> Iterator[Finding]:
    """Name this machine's GPUs, or say why torch cannot use them."""
    fault = gpu_fault() if torch.cuda.device_count() else None
    if fault:
        yield Finding(
            "warning",
            f"torch cannot use this machine's GPU ({fault}). Work done here uses the CPU, and a "
            "task on such a node stops. Install a build of torch that suits the driver.",
        )
        return
    gpus = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    listed = ", ".join(f"{n} x {name}" for name, n in gpus.items())
    yield Finding("ok", f"GPU: {listed or 'none on this machine, so work done here uses the CPU'}.")


def local_gpu(context: Preflight) -> Iterator[Finding]:
    """Check that jobs which run here, and must have a GPU, can use one."""
    if not context.gpu or context.slurm:
        return
    fault = gpu_fault()
    if fault:
        yield Finding(
            "error",
            f"torch cannot use a GPU on this machine ({fault}). Install a build of torch that "
            "suits the card and its driver, or pass --device cpu.",
        )


def loader(context: Preflight) -> Iterator[Finding]:
    """Check that the fast loader has its library, if the jobs ask for that loader."""
    if asks_for_fast(context.overrides):
        try:
            require_opencv()
            stated_limit()
        except UserError as error:
            yield Finding("error", str(error))


def tensorboard(context: Preflight) -> Iterator[Finding]:
    """Check that jobs which are to write curves have the library for it."""
    if "tensorboard" in context.options and not importlib.util.find_spec("tensorboard"):
        yield Finding(
            "error",
            "tensorboard = true needs TensorBoard: pip install 'dare-domainbed[tensorboard]'.",
        )


def domainbed(context: Preflight) -> list[Finding]:
    """Give one finding: where the checkout is, or why there is none that we can use."""
    try:
        checkout.require_upstream_layout()
    except UserError as error:
        return [Finding("error", str(error))]
    return [
        Finding("ok", f"DomainBed: {checkout.root()}, commit {checkout.commit() or 'unknown'}.")
    ]


def registration(
    context: Preflight,
    autoload: bool = True,
    copy_folders: Sequence[Path] = (),
    digests: Mapping[str, str] | None = None,
) -> list[Finding]:
    """Import DomainBed as a job will. Without `autoload`, that is left to the user's setting.

    With `copy_folders`, the plugins are taken from that copy, and must have these `digests`.
    """
    environment = checkout.worker_environment()
    environment[plugins.COPY_VARIABLE] = os.pathsep.join(map(str, copy_folders))
    program = _FRESH_PROCESS
    if digests:
        program += _SAME_DIGESTS.format(digests=dict(digests))
    if not autoload:
        del environment["DARE_DOMAINBED_AUTOLOAD"]
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, "ERM-probe", *context.algorithms],
        env={**os.environ, **environment},
        cwd=checkout.root(),
        capture_output=True,
        errors="replace",
    )
    if not done.returncode:
        return [Finding("ok", "The plugin is registered in a fresh process.")]
    cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    if any(repr(name) in cause for name in plugins.names()):
        return [Finding("error", f"A job would fail. {cause.partition('UserError: ')[2]}")]
    text = (
        f"A fresh process does not get DomainBed with the plugin ({cause}). Unset "
        "DARE_DOMAINBED_AUTOLOAD if it is 0; else install dare-domainbed again with pip, and "
        "whatever this message says is missing."
    )
    return [Finding("error", text)]


def slurm_request(context: Preflight) -> list[Finding]:
    """Ask Slurm whether it would take the jobs, and submit none."""
    if not context.slurm:
        return []
    try:
        objection = slurm.objection(context.sweep, context.slurm)
    except SlurmUnreachable as error:
        return [Finding("error", f"{error} Try on a login node, or pass --cluster local.")]
    if objection:
        asked = ", ".join(f"{key}={value}" for key, value in context.slurm.sbatch.items())
        text = (
            f"Slurm would refuse the request ({objection}). Mend its options, which are: "
            f"{asked or 'none'}. `sinfo -o '%P %c %m %G %l'` shows what each partition has."
        )
        return [Finding("error", text)]
    return [Finding("ok", "Slurm answers, and would accept the request.")]


def slurm_presence(context: Preflight) -> Iterator[Finding]:
    """Say whether Slurm answers, where the work does not ask for it."""
    if context.slurm:
        return
    plain_request = Preflight(sweep=Path("/"), slurm=SlurmOptions())
    if shutil.which("sbatch") and slurm_request(plain_request)[0].level == "ok":
        yield Finding("ok", "Slurm answers.")
    else:
        yield Finding("ok", "Slurm is absent, or takes no plain request; none was asked of it.")
