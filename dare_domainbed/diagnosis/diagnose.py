"""Features or head: which is the bottleneck? For the command `diagnose`, and for Python."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dare_domainbed.arguments import (
    as_list,
    as_optional_path,
    as_path,
    as_texts,
    as_whole_number,
)
from dare_domainbed.data.columns import Columns, Names
from dare_domainbed.devices import resolve_device
from dare_domainbed.diagnosis.arrays import study_features
from dare_domainbed.diagnosis.of_sweeps import SweepOptions, study_sweeps
from dare_domainbed.diagnosis.presentation import diagnosis_document
from dare_domainbed.diagnosis.verdict import Verdict, verdict
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.probing.search import MAX_DRAWS
from dare_domainbed.report.destination import Destination, Place
from dare_domainbed.report.render.document import Document, LongRow
from dare_domainbed.report.render.formats import notebook_html
from dare_domainbed.sources.file import FileSource

DEFAULT_DRAWS = 20  # As in DomainBed's protocol.
_TRIALS_OF_A_FILE = 3  # The fewest that give a useful interval.


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. A notebook shows it as the tables."""

    verdicts: dict[str, Verdict]
    """By the title of each study, which starts with its dataset."""
    rows: list[LongRow] = field(repr=False)
    """The rows of the CSV format, as dicts."""
    document: Document = field(repr=False)
    format: str = field(repr=False)

    def _repr_html_(self) -> str:
        return notebook_html(self.document)


@isolated()
def diagnose(
    input_dir: Place | Iterable[Place] | None = None,
    *,
    features: Place | None = None,
    n_hparams: int = DEFAULT_DRAWS,
    n_trials: int | None = None,
    device: str = "auto",
    datasets: Place | Iterable[Place] | None = None,
    data_dir: Place | None = None,
    skip_control: bool = False,
    test_domains: str | int | Iterable[str | int] | None = None,
    label_column: str | None = None,
    domain_column: str | None = None,
    ignore_columns: Names = (),
    feature_columns: Names = (),
    allow: Names = (),
    format: str | None = None,
    output: Place | None = None,
    plot: Place | None = None,
) -> Diagnosis:
    """Say how much of the loss on an unseen domain lies in the head, and how much in the features.

    It compares honest heads with two that cheat by seeing the held-out domain's labels.

    Parameters
    ----------
    input_dir : path or list of paths, optional
        Finished sweeps, whose backbones are diagnosed. Give either this or `features`.
    features : path, optional
        A file or a folder of features, whose domains are held out in turn.
    n_hparams : int, default=20
        The number of draws of each head.
    n_trials : int, optional
        By default, all the trials of a sweep, or 3 for `features`.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:N". By default, a GPU if torch can use one.
    datasets : str, path or list of them, optional
        With `input_dir`, diagnose only these datasets.
    data_dir : path, optional
        With `input_dir`, where the data is. By default, where each job recorded it.
    skip_control : bool, default=False
        With `input_dir`, whether to leave out the arms on the pretrained backbone.
    test_domains : str, int or list of them, optional
        With `features`, the domains that their network was never trained on. By default, all.
    label_column, domain_column : str, optional
        With `features`, a table's columns of classes and of domains, if they have other names
        than "label" and "domain".
    ignore_columns, feature_columns : str or list of str, optional
        With `features`, the columns to leave out, and those that are features whatever they look
        like.
    allow : str or list of str, optional
        With `features`, the codes of findings about the data to accept.
    format, output, plot : optional
        Files to write the report and its figure to, as for `leaderboard`.

    Returns
    -------
    Diagnosis
        Its `verdicts` map each study's title to a verdict, whose `bottleneck` is "head",
        "features", "neither" or "unknown", and whose `sentences` explain it. Its `rows` have a
        dict for each cell, with the columns of the CSV format.

    Examples
    --------
    Here each domain shows the label in a feature of its own, so only the head fails.

    >>> import numpy as np
    >>> from dare_domainbed import diagnose
    >>> random = np.random.default_rng(0)
    >>> domain = np.repeat([0, 1, 2], 100)
    >>> y = random.integers(2, size=300)
    >>> X = random.normal(size=(300, 3))
    >>> X[np.arange(300), domain] += 6 * y - 3
    >>> np.savez("mine.npz", X=X, y=y, domain=domain)
    >>> found = diagnose(features="mine.npz", n_hparams=1, n_trials=1)
    >>> found.verdicts["mine"].bottleneck
    'head'
    """
    input_dirs = [as_path("input_dir", folder) for folder in as_list(input_dir)]
    held_out = as_list(test_domains)
    if bool(input_dirs) == (features is not None):
        raise UserError("Give either --input_dir or --features.")
    if input_dirs and held_out:
        raise UserError("--test_domains goes with --features only.")
    if not input_dirs and (datasets or data_dir or skip_control):
        raise UserError("--datasets, --data_dir and --skip_control go with --input_dir only.")
    n_hparams = as_whole_number("n_hparams", n_hparams, 1, MAX_DRAWS)
    if n_trials is not None:
        n_trials = as_whole_number("n_trials", n_trials, 1, MAX_DRAWS)
    columns = Columns.from_options(
        label_column=label_column,
        domain_column=domain_column,
        ignore_columns=ignore_columns,
        feature_columns=feature_columns,
        allow=allow,
    )
    columns.require_features(features is not None)
    torch_device = resolve_device(device)
    destination = Destination(format, output, plot)

    with warnings_kept() as warned:
        if features is not None:
            source = FileSource(as_path("features", features), columns)
            if not held_out:
                source.require_known_network("--test_domains")
            n_trials = n_trials or _TRIALS_OF_A_FILE
            studies = [
                study_features(source, source.dataset, n_trials, n_hparams, held_out, torch_device)
            ]
        else:
            options = SweepOptions(
                input_dirs=input_dirs,
                data_dir=as_optional_path("data_dir", data_dir),
                datasets=declarations.declare_paths(as_texts("datasets", datasets)),
                n_hparams=n_hparams,
                n_trials=n_trials,
                with_control=not skip_control,
                device=torch_device,
            )
            studies = study_sweeps(options)

    document = diagnosis_document(studies, list(dict.fromkeys(warned)))
    for warning in document.warnings:
        warn(warning)
    destination.write(document)
    verdicts = {study.dataset: verdict(study) for study in studies}
    return Diagnosis(verdicts, list(document.rows), document, destination.style)
