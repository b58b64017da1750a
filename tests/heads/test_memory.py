import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe
from dare_domainbed.heads import validation
from dare_domainbed.heads.solver import operators, preconditioners
from support import data

WIDTH, N_DOMAINS = 37, 40


class Matrices(TorchFunctionMode):
    """Finds how many WIDTH x WIDTH tensors are ever alive at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakValueDictionary(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for one in result if isinstance(result, tuple) else [result]:
            if isinstance(one, torch.Tensor) and one.shape == (WIDTH, WIDTH):
                self.alive[id(one)] = one
                self.most = max(self.most, len(self.alive))
        return result


@pytest.mark.parametrize("head", [DAREClassifier(l2=10), DARERegressor()], ids=repr)
def test_pooled_whitening_holds_one_matrix_however_many_domains(head):
    X, y, domain = data.domains([30] * N_DOMAINS, WIDTH)
    X[:, 0] *= 1e3  # The whitener is then float64, and the rows float32.

    def most(whitening):
        with Matrices() as matrices:
            head.set_params(whitening=whitening, penalty=1).fit(X.astype(np.float32), y, domain)
        return matrices.most

    assert most("pooled") < 10
    assert most("per_domain") >= N_DOMAINS


class Calls(TorchFunctionMode):
    """Counts the calls to torch, and notes the largest tensor that any gives."""

    count = largest = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("head", [DAREClassifier(), LinearProbe(), LinearProbe(tol=1e-9)], ids=repr)
def test_a_large_input_is_never_copied_whole(head, monkeypatch):
    X, y, domain = data.domains([3_000] * 2, WIDTH)
    X = X.astype(np.float32)
    monkeypatch.setattr(validation, "ROWS_PER_BLOCK", 500)
    monkeypatch.setattr(preconditioners, "_LEAST_RANK", 4)
    with Calls() as held:
        objective = head.fit(X, y, domain).objective_
    monkeypatch.setattr(operators, "_LARGEST_COPY_BYTES", 0)
    with Calls() as streamed:
        head.fit(X, y, domain)
    assert streamed.largest < X.size / 2 <= held.largest
    assert head.converged_
    assert head.objective_ == pytest.approx(objective, abs=head.tol)


def test_a_probes_steps_cost_the_same_however_many_domains_hold_the_rows():
    X, y, _ = data.domains([600], WIDTH)

    def calls(n_domains):
        with Calls() as made:
            LinearProbe().fit(X, y, np.arange(len(y)) % n_domains)
        return made.count

    assert calls(30) < 1.5 * calls(3)
