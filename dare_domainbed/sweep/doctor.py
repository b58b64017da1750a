"""`doctor`: checking the checkout, the data, the weights and Slurm before compute is spent."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dare_domainbed.arguments import PathLike, as_optional_path, as_texts, check_choice
from dare_domainbed.checks import catalog, folders, machine
from dare_domainbed.checks.context import Preflight
from dare_domainbed.host.declarations import declare_paths
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import Finding
from dare_domainbed.sweep import stock_launcher
from dare_domainbed.sweep.spec import read_spec
from dare_domainbed.sweep.spec_file import CLUSTERS


@dataclass(frozen=True)
class DoctorReport:
    """All that `doctor` has found."""

    findings: list[Finding]
    """Each has a `text`, and a `level`: "ok", "table", "warning" or "error"."""

    @property
    def errors(self) -> list[str]:
        """What would crash a run or give wrong numbers."""
        return [finding.text for finding in self.findings if finding.level == "error"]

    @property
    def warnings(self) -> list[str]:
        return [finding.text for finding in self.findings if finding.level == "warning"]


@isolated()
def doctor(
    spec: PathLike | None = None,
    *,
    data_dir: PathLike | None = None,
    datasets: PathLike | Sequence[PathLike] | None = None,
    backbone: PathLike | None = None,
    cluster: str | None = None,
    read_images: bool = False,
    fetch_weights: bool = False,
    on_finding: Callable[[Finding], None] | None = None,
) -> DoctorReport:
    """Check the checkout, the data, the weights and Slurm, as `dare-domainbed doctor` does.

    What the checks find is the result, and raises nothing. A spec that cannot be read does raise.

    Parameters
    ----------
    spec : a sweep's TOML file, whose needs are checked.
    data_dir : the folder of DomainBed's datasets, in place of the spec's.
    datasets : names, folders or manifests. By default the spec's, or else all that are found.
    backbone : a timm model or local weights. By default, the spec's.
    cluster : "slurm" or "local". By default, the spec's.
    read_images : also decode every image.
    fetch_weights : download the backbone's weights now.
    on_finding : a function that is given each finding at once, since some checks take minutes.

    Returns
    -------
    DoctorReport
        It has every one of the `findings`, and the texts of the `errors` and the `warnings`.

    Examples
    --------
    >>> from dare_domainbed import doctor
    >>> doctor("spec.toml").errors
    []
    """
    if cluster is not None:
        check_choice("cluster", cluster, CLUSTERS)
    spec_path = as_optional_path("spec", spec)
    data_folder = as_optional_path("--data_dir", data_dir)
    if spec_path:
        checked = read_spec(spec_path, data_folder, needs_output=False)
        preflight = checked.preflight(cluster or checked.file.cluster)
    else:
        preflight = _preflight_without_spec(data_folder, cluster)

    named = as_texts("--datasets", datasets)
    if named:
        preflight = replace(preflight, datasets=declare_paths(named), groups=())
    elif not spec_path and machine.domainbed(preflight)[0].level == "ok":
        preflight = replace(preflight, datasets=folders.present(preflight.data_dir))
    if backbone:
        preflight = replace(preflight, networks=as_texts("--backbone", backbone), groups=())

    findings = []
    for finding in catalog.examine(preflight, read_images, fetch_weights):
        findings.append(finding)
        if on_finding:
            on_finding(finding)
    return DoctorReport(findings)


def _preflight_without_spec(data_dir: Path | None, cluster: str | None) -> Preflight:
    """Describe a sweep of DomainBed's own script, whose Slurm options are in a file."""
    if cluster is None and os.environ.get(stock_launcher.CONFIG):
        cluster = "slurm"
    slurm = stock_launcher.configuration().slurm if cluster == "slurm" else None
    return Preflight(data_dir=data_dir.absolute() if data_dir else None, slurm=slurm)
