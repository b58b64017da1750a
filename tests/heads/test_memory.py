import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from dare_domainbed import DAREClassifier, DARERegressor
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
