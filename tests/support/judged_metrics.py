"""Each metric from probabilities, by scikit-learn alone."""

import numpy as np
from sklearn import metrics
from sklearn.calibration import calibration_curve


def _ece(y, probabilities):
    confidence, right = probabilities.max(1), probabilities.argmax(1) == y
    accuracies, means = calibration_curve(right, confidence, pos_label=True, n_bins=15)
    sizes = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    return np.average(abs(accuracies - means), weights=sizes[sizes > 0])


def judged(name, y, probabilities):
    """Give it on the leaderboard's scale. The split must hold every class."""
    predicted, binary = probabilities.argmax(1), probabilities.shape[1] == 2
    scores = probabilities[:, 1] if binary else probabilities
    return {
        "accuracy": lambda: 100 * metrics.accuracy_score(y, predicted),
        "balanced_accuracy": lambda: 100 * metrics.balanced_accuracy_score(y, predicted),
        "worst_class": lambda: (
            100 * metrics.confusion_matrix(y, predicted, normalize="true").diagonal().min()
        ),
        "macro_f1": lambda: 100 * metrics.f1_score(y, predicted, average="macro"),
        "auroc": lambda: 100 * metrics.roc_auc_score(y, scores, multi_class="ovr"),
        "nll": lambda: metrics.log_loss(y, probabilities),
        "ece": lambda: 100 * _ece(y, probabilities),
    }[name]()
