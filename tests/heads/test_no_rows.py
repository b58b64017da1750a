"""No array of a fitted head holds a training row, or a cell of one."""

import io
import pickle

import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.spatial.distance import cdist

from dare_domainbed import AdaptiveProbe, EnsembleProbe
from dare_domainbed.heads import registry
from dare_domainbed.heads.tuning.grouping import averaged_column, class_groups, neighbour_groups


def patients(width, n_rows=90):
    """Class 2 has one row and class 3 has three. Domain 2 has two rows. Column 0 is huge."""
    random = np.random.default_rng(width)
    y = np.r_[2, 3, 3, 3, np.arange(n_rows - 4) % 2]
    X = np.exp(random.normal(size=(n_rows, width)) / 2) + y[:, None]
    X[:, 0] *= 1e4
    return X, y, np.r_[np.arange(n_rows - 2) % 2, 2, 2]


@pytest.fixture(scope="module", params=[(8, 1), (8, 3), (120, 1)], ids=str)
def fitted(request):
    """Give a head and its distinct rows, of which it may have seen several copies."""
    width, copies = request.param
    X, y, domain = patients(width)
    repeated = (array.repeat(copies, 0) for array in (X, y, domain))
    return AdaptiveProbe(check_labels=False).fit(*repeated), X


def pickled_arrays(head):
    arrays = []

    class Collector(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                arrays.append(value)
            return NotImplemented

    Collector(io.BytesIO()).dump(head)
    return arrays


def holds_a_cell(head, X):
    numbers = np.concatenate([array.ravel() for array in pickled_arrays(head)])
    return np.isin(numbers, X).any()


def test_no_knot_or_origin_is_a_cell(fitted):
    head, X = fitted
    assert not holds_a_cell(head, X)
    assert holds_a_cell([head, X.min(0)], X)


@pytest.mark.parametrize("name", ["DARE", "DARE-JIT", "ERM-probe", "T3A-probe"])
def test_the_other_heads_hold_only_weights(name):
    X, y, domain = patients(8)
    head = registry.head_spec(name).build({}).set_params(check_labels=False)
    shapes = {array.shape for array in pickled_arrays(head.fit(X / X.std(0), y, domain))}
    assert shapes == {(4, 8), (4,)}


def test_no_centre_or_class_mean_is_near_a_row(fitted):
    head, X = fitted
    rows = head.normalizer_.columns(X)[:, : X.shape[1]]
    class_means = head.to_layer().state["class_means"][:, : X.shape[1]]
    centres = head.normalizer_.centres[0]
    assert len(X) // 5 - 1 <= len(centres) <= len(X) // 5
    usual = np.median(np.sort(cdist(rows, rows))[:, 1])
    assert cdist(np.r_[centres, class_means], rows).min() > usual / 10


def test_each_centre_is_the_mean_of_five_to_nine_rows_of_its_own():
    X, y, domain = patients(120)
    feature_map = EnsembleProbe(check_labels=False).fit(X, y, domain).normalizer_
    rows = feature_map.columns(X)[:, :120]
    shares = np.array([nnls(rows.T, centre)[0] for centre in feature_map.centres[0]])
    is_member = shares > 1e-6
    sizes = is_member.sum(1)
    assert 5 <= sizes.min() <= sizes.max() <= 9
    assert (is_member.sum(0) == 1).all()
    np.testing.assert_allclose(shares, is_member / sizes[:, None], atol=1e-6)


@pytest.mark.parametrize("size", [6, 51])
def test_no_row_follows_from_a_mean_less_the_centres(size):
    X = np.random.default_rng(size).normal(size=(201, 8))
    y = (X[:, 0] > 0).astype(int)
    y[:size] = 2
    X[:size] += 6
    layer = AdaptiveProbe().fit(X, y).to_layer()
    place = layer.feature_map.views["standardised columns"]
    rows = layer.feature_map.columns(X)[:, place]
    centres = layer.feature_map.centres[-1]
    class_mean = layer.state["class_means"][2, place]
    nearest = np.argsort(np.square(centres - class_mean).sum(1))[: size // 5]
    of_the_class = size * class_mean - 5 * centres[nearest].sum(0)
    of_all_rows = -5 * centres.sum(0)  # Standardised columns have a mean of zero.
    assert cdist([of_the_class, of_all_rows], rows).min() > 0.05


def test_class_means_keep_no_more_of_the_radial_features_than_their_scores():
    X = np.random.default_rng(0).normal(size=(300, 4))
    y = (X[:, 0] * X[:, 1] > 0).astype(int)
    layer = AdaptiveProbe().fit(X, y).to_layer()
    mapped = layer.feature_map.array(X)
    true_means = np.stack([mapped[y == code].mean(0) for code in (0, 1)])
    stored = layer.state["class_means"]
    np.testing.assert_allclose(stored @ layer.weight.T, true_means @ layer.weight.T, atol=1e-6)
    radial = slice(len(layer.feature_map.shift), None)
    assert np.linalg.matrix_rank(np.r_[layer.weight, stored][:, radial], 1e-8) <= 2
    assert np.linalg.matrix_rank(np.r_[layer.weight, true_means][:, radial], 1e-8) > 2


def test_a_small_class_does_not_follow_from_the_other_classes(fitted):
    head, X = fitted
    state, width = head.to_layer().state, X.shape[1]
    place = head.normalizer_.views["standardised columns"]
    means, shares = state["class_means"][:, place], state["class_shares"]
    # Standardised columns have a mean of zero.
    solved = -(np.delete(shares, 2) @ np.delete(means, 2, 0)) / shares[2]
    assert np.linalg.norm(solved - head.normalizer_.columns(X)[0, place]) > 0.2 * width**0.5


def test_a_head_does_not_follow_a_target_of_under_five_rows(fitted):
    head, X = fitted
    head = pickle.loads(pickle.dumps(head))
    head.way_ = "self-train"
    np.testing.assert_array_equal(head.adapt(1.5 * X[:4].repeat(9, 0)).coef_, head.coef_)
    assert not np.allclose(head.adapt(1.5 * X[:5]).coef_, head.coef_)


def test_under_five_training_rows_are_refused():
    with pytest.raises(ValueError, match=r"means of 5 rows, .* only 4"):
        EnsembleProbe().fit(np.eye(4), [0, 1, 0, 1])


def test_a_table_of_few_distinct_rows_still_gets_a_kernel():
    X = np.random.default_rng(0).integers(2, size=(300, 2)).astype(float)
    y = X[:, 0] != X[:, 1]
    assert EnsembleProbe().fit(X, y, np.arange(300) % 3).score(X, y) == 1


@pytest.mark.parametrize("seed", range(10))
def test_every_group_has_five_members_or_more(seed):
    random = np.random.default_rng(seed)
    n_rows = random.integers(5, 600)
    groups = neighbour_groups(random.normal(size=(n_rows, 3)))
    assert sorted(groups.ravel()) == list(range(n_rows - n_rows % 5))

    column = random.normal(size=n_rows)
    assert np.unique(averaged_column(column), return_counts=True)[1].min() >= 5
    assert averaged_column(column).sum() == pytest.approx(column.sum())
    assert set(averaged_column(np.full(n_rows, 0.1))) == {0.1}

    sizes = random.integers(9, size=12)
    merged = class_groups(random.normal(size=(12, 3)), sizes)
    assert np.bincount(merged, sizes)[merged].min() >= 5
    assert len(set(merged[sizes >= 5])) == np.sum(sizes >= 5)
