"""`fit_heads`: adding heads to finished sweeps, to pretrained backbones, or to features files."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dare_domainbed.arguments import (
    PathLike,
    as_list,
    as_optional_path,
    as_path,
    as_texts,
    as_whole_number,
    check_choice,
)
from dare_domainbed.data.columns import Columns, Names
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.host.declarations import declare_paths
from dare_domainbed.host.hparams import FOR_EVERY_ALGORITHM
from dare_domainbed.isolation import isolated
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.notices import warn
from dare_domainbed.probing.builder import BACKBONE_STEPS, RequestBuilder
from dare_domainbed.probing.finished_sweeps import requests_on_sweeps
from dare_domainbed.probing.outcomes import (
    FittedHeads,
    carry_out_all,
)
from dare_domainbed.probing.request import SplitPlan
from dare_domainbed.probing.search import MAX_AUGMENTED_PASSES, MAX_DRAWS, head_rows

DEFAULT_HEADS = ("DARE", "ERM-probe")
_DEFAULT_TRIALS = 3
# The sources that each option can go with.
_GOES_WITH = {
    "backbones": ["input_dir"],
    "backbone_step": ["input_dir"],
    "average_weights": ["input_dir"],
    "datasets": ["pretrained"],
    "n_trials": ["features", "pretrained"],
    "single_test_envs": ["features", "pretrained"],
    "test_envs": ["features", "pretrained"],
    "data_dir": ["input_dir", "pretrained"],
    "augmented_passes": ["input_dir", "pretrained"],
}


@isolated()
def fit_heads(
    *,
    output_dir: PathLike,
    input_dir: PathLike | Sequence[PathLike] | None = None,
    pretrained: PathLike | Sequence[PathLike] | None = None,
    features: PathLike | Sequence[PathLike] | None = None,
    algorithms: Names = DEFAULT_HEADS,
    n_hparams: int = 20,
    hparams: Mapping[str, Any] | None = None,
    data_dir: PathLike | None = None,
    augmented_passes: int = 0,
    discard_features: bool = False,
    device: str = "auto",
    label_column: str | None = None,
    domain_column: str | None = None,
    ignore_columns: Names = (),
    feature_columns: Names = (),
    allow: Names = (),
    backbones: Names | None = None,
    backbone_step: str | None = None,
    average_weights: bool = False,
    datasets: PathLike | Sequence[PathLike] | None = None,
    n_trials: int | None = None,
    test_envs: int | str | Sequence[int | str] | None = None,
    single_test_envs: bool = False,
) -> FittedHeads:
    """Fit heads on frozen features, as `dare-domainbed fit-heads` does.

    Each head becomes a DomainBed job in `output_dir`, for `leaderboard` and `export` to read. Heads
    that are there already are not fitted again. If some cannot be fitted, the others are, and then
    a `ValueError` says why.

    Parameters
    ----------
    output_dir : the folder for the heads.
    input_dir : finished sweeps, whose jobs are the backbones. Give this, `pretrained` or
        `features`.
    pretrained : timm models or weights, "hf:NAME" or "module:function".
    features : files or folders of features.
    algorithms : the heads.
    n_hparams : the draws of each head, for each trial and held-out domain.
    hparams : hparams to fix.
    data_dir : the folder of DomainBed's datasets. By default, the one that each job recorded.
    augmented_passes : also fit on this many augmented copies of the training rows.
    discard_features : keep no feature files.
    device : "cpu", "cuda" or "cuda:N". By default, a GPU if torch can use one.
    label_column, domain_column : a table's columns of classes and of domains.
    ignore_columns : columns of a features file to leave out.
    feature_columns : columns that are features, whatever they look like.
    allow : the codes of findings about a features file to accept.
    backbones : with `input_dir`, the algorithms whose jobs get heads. By default, ERM.
    backbone_step : with `input_dir`, "selected" or "last". By default, the selected step if every
        job kept it, unless the heads in `output_dir` stand on the other one.
    average_weights : with `input_dir`, also fit on the mean of each job's checkpoints.
    datasets : with `pretrained`, the names, folders or manifests of the datasets.
    n_trials : with `pretrained` or `features`, the number of trials. By default, 3.
    test_envs : with those, the domains to hold out, by name or by number. By default, all.
    single_test_envs : with those, leave out the heads that only leave-one-out selection needs.

    Returns
    -------
    FittedHeads
        It has `output_dir`, the folders of the `new_heads`, and `n_sources`, the number of
        backbones or features files.

    Examples
    --------
    >>> import numpy as np
    >>> from dare_domainbed import fit_heads
    >>> y = np.arange(180) % 2
    >>> X = np.random.default_rng(0).normal(size=(180, 4)) + y[:, None]
    >>> np.savez("toy.npz", X=X, y=y, domain=np.arange(180) // 60)
    >>> fitted = fit_heads(
    ...     features="toy.npz", output_dir="heads", algorithms="DARE", n_hparams=2, n_trials=1,
    ...     test_envs=0, single_test_envs=True,
    ... )
    >>> len(fitted.new_heads)
    2
    """
    sweeps = [as_path("--input_dir", folder) for folder in as_list(input_dir)]
    networks = as_texts("--pretrained", pretrained)
    files = [as_path("--features", file) for file in as_list(features)]
    _check_options(
        sources={"input_dir": sweeps, "pretrained": networks, "features": files},
        options={
            "backbones": as_list(backbones),
            "backbone_step": backbone_step,
            "average_weights": average_weights,
            "datasets": as_list(datasets),
            "n_trials": n_trials,
            "single_test_envs": single_test_envs,
            "test_envs": as_list(test_envs),
            "data_dir": data_dir,
            "augmented_passes": augmented_passes,
        },
    )
    columns = Columns.from_options(
        label_column=label_column,
        domain_column=domain_column,
        ignore_columns=ignore_columns,
        feature_columns=feature_columns,
        allow=allow,
    )
    columns.require_features(bool(files))
    output = as_path("--output_dir", output_dir).absolute()
    data_folder = as_optional_path("--data_dir", data_dir)
    chosen_device = resolve_device(str(device))
    _require_domainbed(only_to_report=bool(files))

    of_heads, of_backbone = _split_hparams(hparams, is_pretrained=bool(networks))
    heads = as_texts("--algorithms", algorithms)
    if not heads:
        raise UserError("--algorithms names no head. Give, say, DARE.")
    builder = RequestBuilder.for_rows(
        output,
        head_rows(heads, of_heads),
        as_whole_number("--n_hparams", n_hparams, 1, MAX_DRAWS),
        as_whole_number("--augmented_passes", augmented_passes, 0, MAX_AUGMENTED_PASSES),
        keep_features=not discard_features,
    )
    split = _split_plan(n_trials, test_envs, single_test_envs)
    if sweeps:
        trained_by = as_texts("--backbones", backbones) or ["ERM"]
        requests = requests_on_sweeps(
            builder, sweeps, trained_by, backbone_step, average_weights, data_folder
        )
    elif files:
        requests = builder.on_files(files, columns, split)
    else:
        names = declare_paths(as_texts("--datasets", datasets))
        networks = [absolute_name(network) for network in networks]
        requests = builder.on_pretrained(names, networks, of_backbone, split, data_folder)
    return carry_out_all(requests, output, chosen_device)


def _check_options(sources: Mapping[str, Sequence[Any]], options: Mapping[str, Any]) -> None:
    """Require one kind of source, and refuse the options that do not go with it."""
    given = [name for name, values in sources.items() if values]
    if len(given) != 1:
        raise UserError("Give one of --input_dir, --pretrained and --features.")
    for option, allowed in _GOES_WITH.items():
        if options[option] and given[0] not in allowed:
            raise UserError(f"--{option} goes with --{' or --'.join(allowed)} only.")
    if sources["pretrained"] and not options["datasets"]:
        raise UserError("--pretrained needs --datasets.")
    if options["backbone_step"] is not None:
        check_choice("backbone_step", options["backbone_step"], BACKBONE_STEPS)


def _require_domainbed(only_to_report: bool) -> None:
    """Refuse to go on without DomainBed, or just warn if the heads themselves need none."""
    try:
        checkout.root()
    except UserError as error:
        if not only_to_report:
            raise
        warn(f"These heads need no DomainBed, but `collect` does, to report them. {error}")


def _split_hparams(
    hparams: Mapping[str, Any] | None, is_pretrained: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give the hparams of the heads, and those of a pretrained backbone."""
    if hparams is not None and not isinstance(hparams, Mapping):
        raise UserError(f"--hparams takes a dict of hparams and their values, not {hparams!r}.")
    of_heads = {}
    of_backbone = {}
    for key, value in (hparams or {}).items():
        if isinstance(value, np.generic):  # Records are JSON, which has no NumPy numbers.
            value = value.item()
        if is_pretrained and key in FOR_EVERY_ALGORITHM:
            of_backbone[key] = value
        else:
            of_heads[key] = value
    return of_heads, of_backbone


def _split_plan(n_trials: int | None, test_envs: Any, single_test_envs: bool) -> SplitPlan:
    """Give the trials and held-out sets for a source that no job has trained."""
    if n_trials is None:
        n_trials = _DEFAULT_TRIALS
    envs = [int(env) if isinstance(env, np.integer) else env for env in as_list(test_envs)]
    return SplitPlan(
        as_whole_number("--n_trials", n_trials, 1, MAX_DRAWS),
        pairs=not single_test_envs,
        test_envs=envs,
    )
