import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.preprocessing import normalize

from dare_domainbed import LinearProbe
from dare_domainbed.heads.t3a import T3AProbe
from support import data


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("supports", [1, 5, np.inf])
def test_a_template_is_the_mean_direction_of_its_classes_surest_rows(supports, n_classes):
    X, y, domain = data.domains(n_classes=n_classes)
    head, target = T3AProbe(supports=supports).fit(X, y, domain), X[:40] + 0.5
    probe = LinearProbe().fit(X, y, domain)
    np.testing.assert_array_equal(head.decision_function(X), probe.decision_function(X))
    own = probe.coef_ if n_classes > 2 else np.r_[-probe.coef_, probe.coef_] / 2
    pool = np.r_[own, target]
    pool = pool[np.argsort(entropy(probe.predict_proba(pool), axis=1))]
    members = (pool[probe.predict(pool) == label] for label in range(n_classes))
    templates = normalize([normalize(rows[: min(supports, 99)]).sum(0) for rows in members])
    np.testing.assert_allclose(head.adapt(target).predict_proba(X), softmax(X @ templates.T, 1))
