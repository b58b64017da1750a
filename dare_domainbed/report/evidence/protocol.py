"""A paragraph on the protocol, for a paper's appendix. It says only what the records show."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dare_domainbed.evaluation.metrics import ACCURACY
from dare_domainbed.experiments.settings import SMALL_NETWORK, as_text, grouped
from dare_domainbed.notices import abridged
from dare_domainbed.report.archives.paths import path_in
from dare_domainbed.report.boards.board import Board
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.evidence.hparams import are_numbers, drawn_keys, value_in
from dare_domainbed.report.evidence.shown_rows import ShownTable
from dare_domainbed.report.statistics import span
from dare_domainbed.report.views.view import View
from dare_domainbed.store.job import VARIANT_OF
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import FEATURES_FILE
from dare_domainbed.store.results import JobResult

_MOST_LISTED_VALUES = 4  # More numbers than this are given as their range.
_MOST_SEPARATE_SEARCHES = 6  # With more, a sentence for each would drown the paragraph.
_MOST_LISTED_DOMAINS = 12
_EVERY_ROW = "Every method"
_ALWAYS_STATED = ("lr", "batch_size", "weight_decay")  # A reader expects these, drawn or not.
# DomainBed gives these to every algorithm. Any other hparam is the method's own.
_OF_EVERY_ALGORITHM = (
    *("data_augmentation", "class_balanced", "nonlinear_classifier", "freeze_bn", "linear_steps"),
    *("resnet18", "resnet50_augmix", "resnet_dropout", "digits_network", "lars"),
    *("vit", "dinov2", "vit_attn_tune", "vit_dropout"),
)
_SHARED = (*_ALWAYS_STATED, *_OF_EVERY_ALGORITHM)
# DomainBed draws these for its small networks too, which never read them.
_OF_LARGE_NETWORKS = ("resnet_dropout", "vit_dropout")
_NAME_THE_NETWORK = ("timm_backbone", "resnet18")
# Other sentences say these in their own words, or they change no result.
_STATED_ELSEWHERE = ("timm_backbone", "loader", "loader_workers", VARIANT_OF)
_STEP_UNDER_A_HEAD = {
    "selected": "at the step with the best validation accuracy",
    "last": "at its last step",
    "averaged": "with its weights averaged over its checkpoints",
}


class _Row(NamedTuple):
    """One row of one table."""

    dataset: str
    name: str
    entry: Entry

    @property
    def results(self) -> list[JobResult]:
        return list(self.entry.results.values())


def _listed(words: Iterable[str]) -> str:
    """Join words as in "a, b and c", each once."""
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} and {last}" if others else last


def _counted(counts: Iterable[int], noun: str) -> str:
    text = span(counts).replace("-", " to ")
    return f"{text} {noun}" if text == "1" else f"{text} {noun}s"


def _subject(rows: Sequence[_Row], all_rows: Sequence[_Row]) -> str:
    """Name some rows, with their datasets unless they are meant on all that they have."""
    if len(rows) == len(all_rows) and len({row.name for row in rows}) > 1:
        return _EVERY_ROW
    datasets = grouped((row.name, row.dataset) for row in rows)
    all_datasets = grouped((row.name, row.dataset) for row in all_rows)
    names = []
    for name, where in datasets.items():
        names.append(name if where == all_datasets[name] else f"{name} (on {_listed(where)})")
    return _listed(names)


def _sentences(rows: Sequence[_Row], predicate: Callable[[_Row], str]) -> list[str]:
    """Give a sentence for each thing that `predicate` says, about all the rows it is said of."""
    sentences = []
    for said, alike in grouped((predicate(row), row) for row in rows).items():
        if said:
            sentences.append(f"{_subject(alike, rows)} {said}.")
    return sentences


def _data(table: ShownTable, domains: Sequence[str]) -> str:
    """Say what a dataset holds, and which of its domains were held out."""
    sizes = set()
    classes = set()
    held_out: set[tuple[int, ...]] = set()
    for entry in table.rows.values():
        for result in entry.results.values():
            sizes.add(sum(result.last.inputs.sizes))
            classes.add(len(result.last.inputs.classes))
            held_out.add(result.job.test_envs)
    contents = [f"{len(domains)} domains ({abridged(domains, _MOST_LISTED_DOMAINS)})"]
    for counts, noun in ((sizes - {0}, "examples"), (classes - {0}, "classes")):
        if len(counts) == 1:
            contents.append(f"{counts.pop():,} {noun}")
    sentence = f"{table.dataset} has {_listed(contents)}"

    tested = [domain for env, domain in enumerate(domains) if (env,) in held_out]
    if len(tested) == len(domains):
        sentence += "; each domain was held out in turn"
    elif len(tested) > 1:
        sentence += f"; the domains {_listed(tested)} were held out in turn"
    elif tested:
        sentence += f"; the domain {tested[0]} was held out"
    if any(len(envs) > 1 for envs in held_out):
        sentence += "; further jobs held out several domains at once"
    return f"{sentence}."


def _split(row: _Row) -> str:
    job = row.results[0].job
    if not are_numbers([job.holdout_fraction, job.uda_holdout_fraction]):
        return ""
    said = f"kept {100 * job.holdout_fraction:g}% of each domain for validation"
    if job.uda_holdout_fraction:
        said += f", set aside a further {100 * job.uda_holdout_fraction:g}% of what the held-out "
        said += "domain had left"
    return f"{said}, and tested on the rest of the held-out domain"


def _without_folders(value: str) -> str:
    """Cut a path to its last part, since a paper should not name its author's folders."""
    path = path_in(value)
    return value.replace(path, os.path.basename(path.rstrip("/"))) if path else value


def _network(row: _Row) -> str:
    """Name a row's network, as far as its records do."""
    record = row.results[0].last
    name = row.entry.settings["backbone"]
    if name == SMALL_NETWORK:
        return "DomainBed's small network for that data"
    is_named = any(key in (record.hparams or {}) for key in _NAME_THE_NETWORK)
    if is_named or (record.source and record.source.backbone):
        return f'the network "{_without_folders(name)}"'
    return "a network that the records do not name"


def _training(row: _Row) -> str:
    """Say what a row trained or was fitted on, and for how long."""
    source = row.results[0].last.source
    if source and source.backbone == FEATURES_FILE:
        return "fitted a head on a file of features"
    if source and not source.fine_tuned:
        return f"fitted a head on the frozen features of {_network(row)}, with no fine-tuning"
    steps = _counted([result.last.step + 1 for result in row.results], "step")
    if source:
        step = _STEP_UNDER_A_HEAD.get(source.weights, source.weights)
        return (
            f"fitted a head on the frozen features of {_network(row)}, trained for {steps} and "
            f"taken {step}"
        )
    checkpoints = _counted([len(result.records) for result in row.results], "checkpoint")
    return f"trained {_network(row)} for {steps}, with {checkpoints}"


def _search(row: _Row) -> str:
    """Count a row's trials, and the draws of each."""
    draws = defaultdict(set)
    for result in row.results:
        draws[result.job.test_envs, result.job.trial_seed].add(result.job.hparams_seed)
    trials = grouped(iter(draws))
    said = f"had {_counted(map(len, trials.values()), 'trial')}"
    said += f" with {_counted(map(len, draws.values()), 'draw')} of hyperparameters"
    candidates = {result.last.fit.candidates for result in row.results} - {0}
    if candidates:
        said += f", and chose among {_counted(candidates, 'candidate')} inside each draw"
    return said


def _value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else _without_folders(as_text(value))


def _drawn_values(key: str, values: Sequence[Any]) -> str:
    """Give the few values that an hparam had, or the range of its many."""
    if not are_numbers(values):
        return f"{key} in {{{abridged(sorted(set(map(_value, values))), _MOST_LISTED_VALUES)}}}"
    distinct = sorted(set(values))
    if len(distinct) <= _MOST_LISTED_VALUES:
        return f"{key} in {{{', '.join(map(_value, distinct))}}}"
    return f"{key} from {_value(distinct[0])} to {_value(distinct[-1])}"


def _drawn_and_read(row: _Row) -> list[str]:
    """Give the hparams that a row drew, less those that its network has no use for."""
    unread = _OF_LARGE_NETWORKS if row.entry.settings["backbone"] == SMALL_NETWORK else ()
    return [key for key in drawn_keys(row.entry) if key not in unread]


def _ranges(row: _Row) -> str:
    phrases = []
    for key in _drawn_and_read(row):
        phrases.append(_drawn_values(key, [value_in(result, key) for result in row.results]))
    return f"drew {_listed(phrases)}" if phrases else ""


def _pooled_ranges(rows: Sequence[_Row]) -> list[str]:
    """Give each hparam's values once, over all the rows that drew it."""
    places_by_key = defaultdict(list)
    for place, row in enumerate(rows):
        for key in _drawn_and_read(row):
            places_by_key[key].append(place)
    phrases_by_places = defaultdict(list)
    for key, places in places_by_key.items():
        values = []
        for place in places:
            values += [value_in(result, key) for result in rows[place].results]
        phrases_by_places[tuple(places)].append(_drawn_values(key, values))

    sentences = []
    for alike, phrases in phrases_by_places.items():
        subject = _subject([rows[place] for place in alike], rows)
        if subject == _EVERY_ROW:
            subject = "the methods"
        start = "Taken together, " if len(alike) > 1 else ""
        sentences.append(f"{start}{subject} drew {_listed(phrases)}.")
    return sentences


def _search_spaces(rows: Sequence[_Row]) -> list[str]:
    """Give what each row drew, which is all that the records show of its search space."""
    sentences = _sentences(rows, _ranges)
    if len(sentences) > _MOST_SEPARATE_SEARCHES:
        sentences = _pooled_ranges(rows)
    if sentences:
        sentences.append("These are the values that were drawn; the search spaces may be wider.")
    return sentences


def _fixed_values(row: _Row) -> dict[str, str]:
    """Give the hparams with one value in all jobs: the usual, the fixed and the method's own."""
    first = row.results[0]
    keys = dict.fromkeys(sorted(first.job.overrides))
    if row.entry.settings["fine_tuned"] == "true":
        keys = dict.fromkeys(_ALWAYS_STATED) | keys
    for key, value in sorted((first.last.hparams or {}).items()):
        if key not in _SHARED and value is not None:
            keys[key] = None
    phrases = {}
    for key in keys:
        values = {as_text(value_in(result, key)) for result in row.results}
        if key in (first.last.hparams or {}) and len(values) == 1 and key not in _STATED_ELSEWHERE:
            phrases[key] = f"{key} = {_without_folders(values.pop())}"
    return phrases


def _is_of_the_backbone(row: _Row, key: str) -> bool:
    """Say whether an hparam in a head's record is one of the network that it stands on."""
    is_of_networks = key in _SHARED or key.startswith("timm_")
    source = row.results[0].last.source
    return bool(source and source.fine_tuned) and is_of_networks


def _fixed(row: _Row) -> str:
    own = [text for key, text in _fixed_values(row).items() if not _is_of_the_backbone(row, key)]
    return f"had {_listed(own)} in every job" if own else ""


def _fixed_in_backbones(row: _Row) -> str:
    theirs = [text for key, text in _fixed_values(row).items() if _is_of_the_backbone(row, key)]
    return f"stood on networks that had {_listed(theirs)}" if theirs else ""


def _variant(row: _Row) -> str:
    record = row.results[0].last
    if record.source or VARIANT_OF not in record.job.overrides:  # A head repeats its backbone's.
        return ""
    return f"ran {record.job.parent} with some hyperparameters fixed"


def _use_of_test_inputs(row: _Row) -> str:
    return "used the held-out domain's unlabelled inputs" if row.entry.uses_test_inputs else ""


def _loader(row: _Row) -> str:
    return "used dare-domainbed's fast loader" if row.entry.settings.get("loader") == "fast" else ""


def _unfinished(row: _Row) -> str:
    counted = sum(not result.finished for result in row.results)
    if counted:
        return f"had {_counted([counted], 'unfinished job')} among those that count"
    if row.entry.unfinished:
        return f"had {_counted([len(row.entry.unfinished)], 'unfinished job')} left out"
    return ""


def _selection(boards: Sequence[Board], view: View) -> list[str]:
    """Name the selection rules, the metrics and the error bar."""
    titles = list(dict.fromkeys(board.rule.title for board in boards))
    rules = "rules" if len(titles) > 1 else "rule"
    quoted = _listed(f'"{title}"' for title in titles)
    sentence = f"Models were selected by DomainBed's {rules} {quoted}"
    if view.select_by is not ACCURACY:
        sentence += f", with {view.select_by.name} in place of accuracy"
    reported = f"The tables give the mean {view.metric.name} over the trials"
    for board in boards:
        if any(cell.selected and cell.estimate.stderr is not None for cell in board.cells()):
            reported += (
                ", with their population standard deviation divided by the square root of their "
                "number"
            )
            break
    return [f"{sentence}.", f"{reported}."]


def recorded_versions(
    results: Iterable[JobResult], launches: Mapping[Path, Launch]
) -> dict[str, list[str]]:
    """Give the versions of each library, and the commits of DomainBed, that these jobs ran on."""
    versions = defaultdict(set)
    for result in results:
        launch = launches.get(result.folder)
        if not launch:
            continue
        if launch.commit:
            versions["DomainBed commit"].add(launch.commit)
        for library, version in launch.versions.items():
            versions[library].add(version)
    return {library: sorted(found) for library, found in versions.items()}


def _versions(rows: Sequence[_Row], launches: Mapping[Path, Launch]) -> str:
    results = []
    for row in rows:
        results += row.results
    phrases = []
    for library, versions in recorded_versions(results, launches).items():
        phrases.append(f"{library} {' or '.join(versions)}")
    if not phrases:
        return "The records name no software versions."
    n_known = sum(result.folder in launches for result in results)
    if n_known < len(results):
        return (
            f"Of the {len(results):,} jobs, {n_known:,} ran on {_listed(phrases)}; the others "
            "recorded no versions."
        )
    return f"The jobs ran on {_listed(phrases)}."


def protocol(
    tables: Sequence[ShownTable],
    boards: Sequence[Board],
    view: View,
    launches: Mapping[Path, Launch],
) -> str:
    """Give the paragraph on the rows that are shown."""
    domains = {board.dataset: board.columns for board in boards}
    sentences = []
    rows = []
    for table in tables:
        sentences.append(_data(table, domains[table.dataset]))
        for name, entry in table.rows.items():
            rows.append(_Row(table.dataset, name, entry))
    for predicate in (
        _split,
        _variant,
        _training,
        _use_of_test_inputs,
        _loader,
        _search,
        _unfinished,
    ):
        sentences += _sentences(rows, predicate)
    sentences += _search_spaces(rows)
    sentences += _sentences(rows, _fixed)
    sentences += _sentences(rows, _fixed_in_backbones)
    sentences += _selection(boards, view)
    sentences.append(_versions(rows, launches))
    return " ".join(sentences)
