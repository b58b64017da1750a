"""`fit` and `predict` on ordinary tables, beside scikit-learn's defaults and the majority class.

    python -m benchmarks.tables [FOLDER]

FOLDER is as for `benchmarks.new_site`. Each table's largest domain is the new site. scikit-learn
gets the same rows, columns and encoding, and its logistic regression gets them standardized.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import show
from benchmarks.new_site import MISSING, options_of
from dare_domainbed import fit, predict
from dare_domainbed.data.doubts import CODES
from dare_domainbed.errors import UserError
from support import data


def with_its_flags(function, *arguments, **options):
    """Call a function, again with the flags of its refusal if need be, and give those too."""
    try:
        return function(*arguments, **options), {}
    except UserError as refusal:
        flags = options_of(refusal)
        return function(*arguments, **options, **flags), flags


def measure(table, label, domain):
    table = table[~table[label].isin(MISSING) & ~table[domain].isin(MISSING)]
    is_new = table[domain] == table[domain].value_counts().index[0]
    old, new = table[~is_new], table[is_new].drop(columns=label)
    model, fit_flags = with_its_flags(fit, old, label_column=label, domain_column=domain)
    labels, predict_flags = with_its_flags(predict, model, new)
    guesses = [labels["label"]]
    X, new_X = (model.preprocess(rows, allow=list(CODES)).numpy() for rows in (old, new))
    logistic = make_pipeline(StandardScaler(), LogisticRegression())
    for estimator in (logistic, HistGradientBoostingClassifier(random_state=0)):
        guesses.append(estimator.fit(X, old[label]).predict(new_X))
    guesses.append(old[label].mode()[0])
    accuracies = [100 * np.mean(table[label][is_new] == guess) for guess in guesses]
    return [len(new), *accuracies, f"{fit_flags or ''}{predict_flags or ''}"]


def main(folder):
    warnings.simplefilter("ignore")
    rows = []
    for entry in pd.read_csv(folder / "index.csv", keep_default_na=False).itertuples():
        table = pd.read_csv(folder / entry.file, dtype=str, keep_default_na=False)
        table = table.drop(columns=entry.ignore.split())
        rows.append([Path(entry.file).stem, *measure(table, entry.label, entry.domain)])
    rows.append(["Avg", None, *np.mean([row[2:6] for row in rows], axis=0), ""])
    show(["table", "new rows", "ours", "logistic", "boosted trees", "majority", "flags"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else data.REAL / "tables")
