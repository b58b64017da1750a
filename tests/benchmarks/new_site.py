"""How often the check of a new site refuses an honest domain, and catches a planted mistake.

    python -m benchmarks.new_site [FOLDER]

FOLDER has tables, and an index.csv with the columns file, label, domain and ignore. Each domain of
each table is held out in turn. Mistakes are planted in the table's three most important columns.
"""

import shlex
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError
from dare_domainbed.model.column_summaries import summarize
from dare_domainbed.model.new_rows import RowReader
from support import data

MISSING = ["", "NA"]


def options_of(refusal):
    """Give the flags at the end of a refusal as keywords."""
    options = {}
    for word in shlex.split(str(refusal).splitlines()[-1]):
        if word.startswith("--"):
            values = options.setdefault(word[2:], [])
        elif not options:
            raise refusal
        else:
            values.append(word)
    return options


def read(table, label, domain):
    """Read a table as `fit` does, with the flags that its one refusal may give."""
    names = {"label_column": label, "domain_column": domain}
    try:
        return read_features(table, Columns.from_options(**names), to_compare=False)
    except UserError as refusal:
        columns = Columns.from_options(**names, **options_of(refusal))
        return read_features(table, columns, to_compare=False)


def by_importance(features):
    """Rank the columns by how much they move the logits of a logistic regression."""
    encoding = Encoding.fitted(features)
    X = encoding.encode(features).X.astype(float)
    X = (X - X.mean(0)) / np.maximum(X.std(0), 1e-9)
    weights = LogisticRegression(C=0.1, max_iter=300).fit(X, features.y).coef_
    owners = encoding.numbers + [encoding.numbers[place] for place in encoding.marked]
    for name, categories in zip(encoding.texts, encoding.categories, strict=True):
        owners += [name] * len(categories)
    owners = np.array(owners)
    effect = {name: (X[:, owners == name] @ weights[:, owners == name].T).std() for name in owners}
    return sorted(map(str, effect), key=effect.get, reverse=True)


def mistakes(new, important, encoding):
    """Give each kind of mistake in each of these columns that has cells to get wrong."""
    for place, name in enumerate(important):
        if name not in encoding.columns or new[name].isin(MISSING).all():
            continue
        other = important[(place + 1) % len(important)]
        yield "a column is empty", new.assign(**{name: ""})
        if other != name:
            yield "two columns are swapped", new.assign(**{name: new[other], other: new[name]})
        if name in encoding.numbers:
            values = pd.to_numeric(new[name], errors="coerce")
            if values.fillna(0).any():
                yield "a tenfold unit", new.assign(**{name: values * 10})
                yield "a tenfold unit", new.assign(**{name: values / 10})
                yield "(pounds for kilograms)", new.assign(**{name: values * 2.2046})
            coded = values.where(np.arange(len(new)) % 10 > 0, -9999)
            yield "a code for missing", new.assign(**{name: coded})
        else:
            letters = {cell: f"{cell[:1].upper()}{n}" for n, cell in enumerate(new[name].unique())}
            recoded = new[name].where(new[name].isin(MISSING), new[name].map(letters))
            yield "other names of categories", new.assign(**{name: recoded})


def refusal_of(reader, rows):
    try:
        reader.read(rows)
    except UserError as error:
        return str(error)
    return ""


def measure(table, label, domain):
    """Give, for honest domains and for each kind of mistake, whether each case was refused."""
    table = table[~table[label].isin(MISSING) & ~table[domain].isin(MISSING)]
    important = by_importance(read(table, label, domain).features)[:3]
    refused = defaultdict(list)
    for name in table[domain].unique():
        file = read(table[table[domain] != name], label, domain)
        encoding = Encoding.fitted(file.features)
        reader = RowReader(encoding, summarize(file.features, encoding, file.missing_codes), domain)
        new = table[table[domain] == name]
        refusal = refusal_of(reader, new)
        refused["honest"].append(bool(refusal))
        if refusal:  # It would be refused with any mistake too, which shows nothing.
            print(f"  {domain} = {name}: {' '.join(refusal.splitlines()[:2])}"[:260])
            continue
        for kind, rows in mistakes(new, important, encoding):
            refused[kind].append(bool(refusal_of(reader, rows)))
    return refused


def main(folder):
    warnings.simplefilter("ignore")
    results = defaultdict(list)
    for entry in pd.read_csv(folder / "index.csv", keep_default_na=False).itertuples():
        table = pd.read_csv(folder / entry.file, dtype=str, keep_default_na=False)
        refused = measure(table.drop(columns=entry.ignore.split()), entry.label, entry.domain)
        print(
            entry.file, *(f"| {kind[:16]} {np.mean(refused[kind]):.0%}" for kind in sorted(refused))
        )
        for kind, cases in refused.items():
            results[kind] += cases
    honest = results.pop("honest")
    print(f"\nHonest domains that were refused: {sum(honest)} of {len(honest)}")
    for kind, cases in sorted(results.items()):
        print(f"Caught, {kind}: {np.mean(cases):.1%} of {len(cases)}")
    five = [np.mean(cases) for kind, cases in results.items() if not kind.startswith("(")]
    print(f"Mean of the five kinds: {np.mean(five):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else data.REAL / "tables")
