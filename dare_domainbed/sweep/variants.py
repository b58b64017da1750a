"""The `[variants.NAME]` tables of a spec: further rows of an algorithm or a head."""

from dataclasses import dataclass

import msgspec

from dare_domainbed.arguments import check_choice
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.store.job import Hparams
from dare_domainbed.sweep import spec_hparams
from dare_domainbed.sweep.spec_file import SpecFile, is_a_key

CHEATING_ROW = "cheating-full"  # What the jobs that train on every domain are called.


@dataclass(frozen=True)
class Variant:
    """A row that is its parent with some hparams fixed. It has its parent's seeds and draws."""

    name: str
    parent: str
    fixed: Hparams
    is_head: bool


def _of_a_head(name: str, head: str, fixed: Hparams, table: str, trainable: list[str]) -> Variant:
    """Check the variant of a head. Under the head's own name, it fixes hparams of that row."""
    if name in trainable or (registry.is_head(name) and head != name):
        raise UserError(f"{table} would pass for the algorithm {name}. Rename it.")
    for key in fixed:
        check_choice(f"key in {table}:", key, registry.head_spec(head).space)
    return Variant(name, registry.ALIASES.get(head, head), fixed, is_head=True)


def _of_an_algorithm(
    name: str, parent: str, fixed: Hparams, file: SpecFile, trainable: list[str]
) -> Variant:
    """Check the variant of an algorithm that is trained."""
    table = f"[variants.{name}]"
    if name in trainable or name == CHEATING_ROW or registry.is_head(name):
        raise UserError(f"{table} would pass for the algorithm {name}. Rename it.")
    if "+" in name or name.endswith("-avg"):
        raise UserError(f"{table} would pass for a row of heads, by its + or -avg. Rename it.")
    if not fixed:
        raise UserError(f"{table} would only repeat {parent}. Give it an hparam to fix.")
    if "timm_backbone" in fixed:
        raise UserError(f"{table} cannot set the network. Give backbone a list of networks.")
    if not file.why_nothing_trains():  # If nothing does, the row is refused as any trained one is.
        alone = msgspec.structs.replace(file, hparams=fixed)
        spec_hparams.training_overrides(alone, [parent], [], table)
    return Variant(name, parent, fixed, is_head=False)


def _of_variants_table(name: str, file: SpecFile, trainable: list[str]) -> Variant:
    """Read the table `[variants.NAME]`."""
    table = f"[variants.{name}]"
    registry.check_row_name(name)
    fixed = dict(file.variants[name])
    parent = fixed.pop("algorithm", name if registry.is_head(name) else None)
    if not isinstance(parent, str):
        raise UserError(f'{table} must name what it varies, as in algorithm = "CORAL".')
    for key in fixed:
        if is_a_key(key):
            raise UserError(f"{table} takes only hparams. Move {key} above the tables.")
    if parent in trainable:
        return _of_an_algorithm(name, parent, fixed, file, trainable)
    if not registry.is_head(parent) and (parent in file.variants or parent in file.heads):
        raise UserError(
            f"{table} names the variant {parent}. Name its algorithm, and repeat its hparams."
        )
    known = [*trainable, *registry.head_specs(), *registry.ALIASES]
    check_choice(f"algorithm in {table}:", parent, known)
    return _of_a_head(name, parent, fixed, table, trainable)


def _of_heads_table(name: str, file: SpecFile, trainable: list[str]) -> Variant:
    """Read the table `[heads.NAME]`, which is a variant with `head` for `algorithm`."""
    table = f"[heads.{name}]"
    if name in file.variants:
        raise UserError(f"{table} and [variants.{name}] would be one row. Keep one.")
    fixed = dict(file.heads[name])
    head = fixed.pop("head", name if registry.is_head(name) or name in trainable else None)
    if not isinstance(head, str):
        raise UserError(f'{table} must name its head, as in head = "DARE".')
    return _of_a_head(name, head, fixed, table, trainable)


def parents_named(file: SpecFile) -> list[str]:
    """Give what the tables name as their algorithms, before any is checked."""
    return [str(table.get("algorithm", "ERM")) for table in file.variants.values()]


def variants_of(file: SpecFile, trainable: list[str]) -> dict[str, Variant]:
    """Read and check a spec's variants. `trainable` are the algorithms that are no heads."""
    variants = {}
    for name in file.heads:
        variants[name] = _of_heads_table(name, file, trainable)
    for name in file.variants:
        variants[name] = _of_variants_table(name, file, trainable)
    return variants
