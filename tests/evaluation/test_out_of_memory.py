"""A fit moves to the CPU however torch words the GPU's lack of memory."""

import numpy as np
import pytest
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads.training_set import TrainingSet
from support import data

X, Y, DOMAIN = data.domains()
# Worded as the macros in torch's ATen/cuda/Exceptions.h word them.
LACKS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError(
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`. "
    ),
    RuntimeError("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnXsyevd(`"),
]


def logits(device):
    holdout = Holdout(split_domains(DOMAIN, trial=0), test_envs=[2])
    source = GivenFeatures(Features(X, Y, DOMAIN), ())
    [evaluation] = evaluate(source, holdout, [Draws("DARE", [{}])], device)
    return evaluation.predictors[0].logits(X)


def fail_on_the_card(monkeypatch, error):
    real = TrainingSet.of.__func__

    def of(cls, head, *inputs):
        if head.device == "cuda":
            raise error
        return real(cls, head, *inputs)

    monkeypatch.setattr(TrainingSet, "of", classmethod(of))


@pytest.mark.parametrize("error", LACKS, ids=lambda error: str(error)[:45])
def test_a_lack_of_memory_moves_the_fit_to_the_cpu(monkeypatch, capsys, error):
    fail_on_the_card(monkeypatch, error)
    np.testing.assert_array_equal(logits("cuda"), logits("cpu"))
    assert "so the CPU fits it" in capsys.readouterr().err


def test_another_error_of_the_card_is_not_hidden(monkeypatch):
    text = "CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm(handle)`"
    fail_on_the_card(monkeypatch, RuntimeError(text))
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        logits("cuda")
