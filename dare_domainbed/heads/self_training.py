"""Moving a linear head to a domain of which only unlabelled rows are known.

Nothing here holds a rows-by-rows matrix, and past `MOST_ROWS` the cost stops growing.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from dare_domainbed.heads.products import product

MOST_ROWS = 30_000
P = dict(
    shr=0.5,
    rounds=4,
    sharp=4,
    bal=0.5,
    mix=1.0,
    anchor=5,
    K=10,
    alpha=0.8,
    tr=10,
    temp=1,
    spread=0,
    ctr=1,
    keep=0, lo=.3, wd=.3,
)
_SIMILARITIES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Source:
    """All that adapting needs of the training domains."""

    weight: Tensor  # (classes, width)
    bias: Tensor
    class_means: Tensor  # (classes, width)
    class_shares: Tensor

    def scores(self, rows: Tensor) -> Tensor:
        return product(rows, self.weight.T) + self.bias


def _guessed_shares(source: Source, rows: Tensor) -> Tensor:
    guesses = source.scores(rows).argmax(1)
    guessed = torch.bincount(guesses, minlength=len(source.bias)).to(rows) / len(rows)
    distance = (guessed - source.class_shares).abs().sum() / 2
    mix = ((distance / (1 - source.class_shares.min()) - P["lo"]) / P["wd"]).clamp(0, 1)
    m2 = mix.clamp(min=P["mix"])
    return m2 * guessed + (1 - m2) * source.class_shares, mix * guessed + (1 - mix) * source.class_shares


def centred(source: Source, rows: Tensor) -> Source:
    """Follow the target's mean, less the part of it that its guessed class shares explain."""
    shares, s2 = _guessed_shares(source, rows)
    shift = (rows.mean(0) - shares @ source.class_means) * _trust(rows, source, P["ctr"])
    bias = source.bias - source.weight @ shift
    return Source(source.weight, bias, source.class_means + shift, s2)


def _trust(rows: Tensor, source: Source, rows_a_class: float) -> float:
    return len(rows) / (len(rows) + rows_a_class * len(source.bias))


def _neighbour_graph(rows: Tensor, count: int) -> sparse.csr_matrix:
    """Join each row to its nearest by cosine, with symmetric and normalized weights."""
    units, found = torch.nn.functional.normalize(rows), []
    step = max(_SIMILARITIES_AT_ONCE // len(rows), 1)
    for start in range(0, len(rows), step):
        cosines = product(units[start : start + step], units.T)
        cosines.diagonal(start).fill_(-1)
        found.append(cosines.topk(count))
    weights, nearest = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
    starts = np.arange(0, len(nearest) + 1, count)
    entries = (weights.clamp(min=0) ** 3).numpy(), nearest.numpy(), starts
    graph = sparse.csr_matrix(entries, shape=(len(rows), len(rows)))
    graph += graph.T
    scale = sparse.diags(np.asarray(graph.sum(1)).ravel().clip(1e-12) ** -0.5)
    return scale @ graph @ scale


def _soft_labels(scores: Tensor, shares: Tensor, graph: sparse.csr_matrix, pull: float) -> Tensor:
    own = (scores * P["temp"]).softmax(1)
    floor = 0.01 / len(shares)
    own *= ((shares + floor) / (own.mean(0) + floor)) ** P["bal"]
    seed = smooth = (own / own.sum(1, keepdim=True)).numpy()
    for _ in range(15):
        smooth = pull * (graph @ smooth) + (1 - pull) * seed
    return (P["sharp"] * torch.from_numpy(smooth).clamp(min=1e-6).log()).softmax(1)


def _discriminant(white: Tensor, soft: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a linear discriminant to centred rows, whose shrunk covariance is the identity."""
    counts, sums = soft.sum(0)[:, None], product(soft.T, white)
    means = (sums + P["anchor"] * anchors) / (counts + P["anchor"])
    # The scatter within classes is I - between' between, which Woodbury's identity inverts.
    between = sums * ((1 - P["shr"]) / len(white) / (counts + 1)).sqrt()
    small = torch.eye(len(between)).to(between) - between @ between.T
    weight = means + means @ between.T @ torch.linalg.solve(small, between)
    bias = -(weight * means).sum(1) / 2
    return weight - weight.mean(0), bias - bias.mean()


def self_trained(source: Source, rows: Tensor) -> Source:
    """Refit on the target's own guessed labels, which neighbouring rows put right."""
    mean, trust = rows.mean(0), _trust(rows, source, P["tr"])
    spread = rows - mean
    covariance = product(spread.T, spread).double() / len(rows)
    variance = float(covariance.diagonal().mean())
    if len(rows) < 2 or not variance > 1e-12 * float(mean.square().mean()):
        return source
    covariance *= 1 - P["shr"]
    covariance.diagonal().add_(P["shr"] * variance)
    root = torch.linalg.cholesky(covariance.to(rows), upper=True)
    white, anchors = (
        torch.linalg.solve_triangular(root, part, upper=True, left=False).contiguous()
        for part in (spread, source.class_means - mean)
    )
    count = int(np.clip(len(rows) / len(source.bias) / 3, 1, P["K"]))
    graph = _neighbour_graph(white, count)
    first = scores = source.scores(rows)
    trust *= 1 - P["keep"]
    for _ in range(P["rounds"]):
        sc = scores / scores.std() * P["spread"] if P["spread"] else scores
        soft = _soft_labels(sc, source.class_shares, graph, P["alpha"] * trust)
        weight, bias = _discriminant(white, soft, anchors)
        own = product(white, weight.T) + bias
        scale = trust * first.std() / own.std().clamp(min=1e-12)
        scores = scale * own + (1 - trust) * first
    weight = torch.linalg.solve_triangular(root, weight.T, upper=True).T
    return replace(
        source,
        weight=scale * weight + (1 - trust) * source.weight,
        bias=scale * (bias - weight @ mean) + (1 - trust) * source.bias,
    )
