"""Which differences between jobs' flags, or between their hparams, can change a result."""

import re
from collections.abc import Sequence

from dare_domainbed.experiments.settings import LOADERS, as_text, value_of
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.results import JobResult

# These say where a job ran, or what it is called. None changes a result, whatever its value.
_INCIDENTAL = re.compile(
    r"((cuda|gpu)_)?(devices?|gpus?|cuda)(_(id|ids|idx|index|num))?|(\w+_)?workers|verbose|quiet"
    r"|hostname|timestamp|comment|slurm_\w+|local_rank|(master_)?port"
    r"|((exp|experiment|run|job|unique|wandb|wandb_run)_?)?(name|id|tag)"
    r"|listing_order|evaluate"  # The latter changes the random stream alone, as workers do.
)
# These say what a job logged and saved. A number under such a name may be any setting.
_OF_OUTPUT = re.compile(
    r"(^|_)(wandb|tensorboard|tb|comet|mlflow|logdir|logfile|logger|logging|save)(_|$)"
    r"|^(log|out|output|result|results)(_(dir|file|path|name|level|folder))?$"
    r"|_log(_(dir|file|path))?$|^log_(out|output|err)$|^(ckpt|checkpoint|run|work|exp|tmp)_?dir$"
)
_NUMBERS = re.compile(r"[\[\]\s,e+.\d-]*\d[\[\]\s,e+.\d-]*")


def given_value(given: Hparams | None, key: str) -> str:
    """Give a flag's or an hparam's value as text. One that is off counts as one that is absent.

    A key that a later version of a fork added does nothing while it is off.
    """
    value = (given or {}).get(key)
    if value is None or value is False:
        return value_of({}, key)
    return as_text(value)


def _can_change_results(key: str, values: set[str]) -> bool:
    """Judge a key by its name, and by the values that it was seen to have."""
    name = key.lower()
    if _INCIDENTAL.fullmatch(name):
        return False
    if name == "loader" and values.issubset(LOADERS):  # The setting `loader` says which one ran.
        return False
    if name.endswith("_log") and "true" in values:  # It may turn on a logarithm.
        return True
    if _OF_OUTPUT.search(name):
        return any(_NUMBERS.fullmatch(value) for value in values)
    return True


def keys_that_matter(all_given: Sequence[Hparams | None]) -> list[str]:
    """Give the keys whose values differ between these jobs, less those that change no result."""
    if all(given == all_given[0] for given in all_given):
        return []
    keys: set[str] = set()
    for given in all_given:
        keys.update(given or ())
    found = []
    for key in sorted(keys):
        values = {given_value(given, key) for given in all_given}
        if len(values) > 1 and _can_change_results(key, values):
            found.append(key)
    return found


def differing_flags(rows: Sequence[Sequence[JobResult]]) -> list[str]:
    """Give the flags of a fork that are fixed within each row, but not alike in all."""
    varying_within_a_row = set()
    for row in rows:
        varying_within_a_row.update(keys_that_matter([result.job.flags for result in row]))
    between_rows = keys_that_matter([row[0].job.flags for row in rows])
    return [key for key in between_rows if key not in varying_within_a_row]
