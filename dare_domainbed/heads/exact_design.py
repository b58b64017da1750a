"""The map from weights to logits in float64, straight from the caller's rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dare_domainbed.heads.inputs import Domains
from dare_domainbed.heads.whiteners import Whiteners


class ExactDesign:
    """B' W_e x if given whiteners, and B' (x - centre) + b if given a centre."""

    def __init__(self, domains: Domains, given: Whiteners | Tensor) -> None:
        self.domains, self.domain_sizes = domains, domains.sizes
        self.whiteners = given if isinstance(given, Whiteners) else None
        self.centre = None if isinstance(given, Whiteners) else given.double()
        self.penalised = domains.means.new_ones(domains.n_features + (self.centre is not None))
        self.penalised[domains.n_features :] = 0
        self._members = self.whiteners.members if self.whiteners else [range(len(domains))]
        self._held: list[Tensor] = []

    def held(self) -> "ExactDesign":
        """Keep the rows on the device from now on. One pass does not pay for that memory."""
        self._held = self._held or [
            torch.cat(list(self._rows(e))) for e in range(len(self.domains))
        ]
        return self

    def _rows(self, e: int) -> Iterator[Tensor]:
        if self._held:
            yield self._held[e]
            return
        for block in self.domains.blocks(e, torch.float64, small=True):
            yield block if self.centre is None else block.sub_(self.centre)

    def _whiten(self, at: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.apply(at, vectors, heads) if self.whiteners else vectors

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        logits, width = [], self.domains.n_features
        for at, members in enumerate(self._members):
            slopes = self._whiten(at, weights[:, :, :width].contiguous(), heads)
            logits += [torch.cat([slopes @ rows.T for rows in self._rows(e)], 2) for e in members]
        return logits if self.centre is None else [z.add_(weights[:, :, -1:]) for z in logits]

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        total = self.penalised.new_zeros(*gradients[0].shape[:2], self.domains.n_features)
        for at, members in enumerate(self._members):
            raw = torch.zeros_like(total).flatten(0, 1)
            for e in members:
                flat, start = gradients[e].flatten(0, 1), 0
                for rows in self._rows(e):
                    raw.addmm_(flat[:, start : start + len(rows)], rows)
                    start += len(rows)
            total += self._whiten(at, raw.view_as(total), heads)
        if self.centre is None:
            return total
        return torch.cat([total, torch.stack([g.sum(2) for g in gradients]).sum(0)[..., None]], 2)

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.constrain(weights, heads) if self.whiteners else weights

    def scaled_rows(self, weights: Sequence[Tensor], head: Tensor) -> Iterator[Tensor]:
        """Yield the rows as one head's weights meet them, each times the root of its weight."""
        for at, members in enumerate(self._members):
            for e in members:
                for rows, scales in zip(
                    self._held[e].split(4_096), weights[e].sqrt().split(4_096), strict=True
                ):
                    scaled = self._whiten(at, rows[None], head)[0] * scales[:, None]
                    yield scaled if self.centre is None else torch.cat([scaled, scales[:, None]], 1)
