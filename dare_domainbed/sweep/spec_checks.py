"""Refusing a spec whose keys do not go together, or do not suit its datasets."""

from collections.abc import Sequence

from dare_domainbed.checks.folders import check_name
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations
from dare_domainbed.probing.search import HeadRow
from dare_domainbed.store.checkpoint_files import is_averaged
from dare_domainbed.sweep.spec_file import SpecFile

_TRAINING_KEYS = (
    "steps",
    "checkpoint_freq",
    "backbone_draws",
    "cheating",
    "resume",
    "evaluate",
    "tensorboard",
)


def _keys_set(file: SpecFile, keys: Sequence[str]) -> list[str]:
    """Give those of the keys that are not at their defaults."""
    defaults = SpecFile()
    return [key for key in keys if getattr(file, key) != getattr(defaults, key)]


def _backbone_keys_set(file: SpecFile) -> list[str]:
    """Give the keys by which the spec asks something of the jobs that get heads."""
    keys = _keys_set(file, ["backbones", "average_weights"])
    if file.backbone_step == "selected":  # Every job has a last step, so "last" asks nothing.
        keys.append("backbone_step")
    return keys


def check_keys_go_together(file: SpecFile, trained: list[str], rows: list[HeadRow]) -> None:
    """Refuse a key that would have no effect on these algorithms and heads."""
    if not trained and not rows:
        raise UserError('The spec names no algorithm. Add, say, algorithms = ["ERM", "DARE"].')
    if file.backbone_draws and file.backbone_draws > file.n_hparams:
        raise UserError("backbone_draws cannot be above n_hparams, the number of draws in all.")
    for_heads = _backbone_keys_set(file) + _keys_set(file, ["features"])
    if for_heads and not rows:
        raise UserError(f"{for_heads[0]} is for heads, and algorithms names none. Add, say, DARE.")
    for_files = file.columns().given_options()
    if for_files and not file.features:
        raise UserError(f"{for_files[0]} is for features files, and the spec names none.")
    if file.features and file.augmented_passes:
        raise UserError("A features file has no images, so remove augmented_passes.")
    if file.why_nothing_trains():
        _check_without_training(file, trained)


def _check_without_training(file: SpecFile, trained: list[str]) -> None:
    """Refuse what only training would use, in a spec that trains nothing."""
    reason = file.why_nothing_trains()
    if trained:
        raise UserError(f"{reason} trains no network, so remove {trained} from algorithms.")
    unused = _backbone_keys_set(file) + _keys_set(file, _TRAINING_KEYS)
    if file.backbone and not file.datasets:
        unused.append("backbone")
    if unused:
        raise UserError(f"{reason} trains no network, so remove {unused[0]}.")
    if file.datasets and not file.backbone and "timm_backbone" not in file.hparams:
        raise UserError('fine_tune = false needs a backbone, such as "resnet50.a1_in1k".')


def check_dataset(dataset: str, file: SpecFile) -> None:
    """Refuse an unknown dataset, or one with too few domains or checkpoints for the spec."""
    check_name(dataset)
    if "leave_one_out" in file.selection:
        n_domains = declarations.n_environments(dataset)
        if n_domains < 3:
            raise UserError(f"leave_one_out needs three domains, but {dataset} has {n_domains}.")
    steps = file.steps or declarations.default_steps(dataset)
    checkpoint_freq = file.checkpoint_freq or declarations.default_checkpoint_freq(dataset)
    if file.average_weights and steps and checkpoint_freq:
        last_step = steps - 1
        checkpoint_before = (last_step - 1) // checkpoint_freq * checkpoint_freq
        if not is_averaged(checkpoint_before, last_step):
            raise UserError(
                f"{dataset} would have one checkpoint to average. Lower checkpoint_freq."
            )
