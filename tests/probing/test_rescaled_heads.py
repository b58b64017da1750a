"""Heads that scaled their features up share no row with those from before heads could."""

import json

import numpy as np
import pytest

from dare_domainbed import fit_heads
from support.commands import leaderboard

pytestmark = pytest.mark.domainbed


@pytest.mark.parametrize(("size", "n_rows"), [(1e-4, 2), (1, 1)])
def test_an_older_head_stands_apart_only_where_scaling_mattered(tmp_path, size, n_rows):
    y = np.arange(180) % 2
    X = size * (np.random.default_rng(0).normal(size=(180, 4)) + y[:, None])
    np.savez(tmp_path / "toy.npz", X=X, y=y, domain=np.arange(180) // 60)
    fitted = fit_heads(
        features=tmp_path / "toy.npz",
        output_dir=tmp_path / "heads",
        algorithms="ERM-probe",
        n_hparams=1,
        n_trials=1,
        test_envs=[0, 1],
        single_test_envs=True,
    )
    file = fitted.new_heads[0] / "results.jsonl"
    record = json.loads(file.read_text())
    record["dare_fit"] = {"rows": record["dare_fit"]["rows"]}
    file.write_text(json.dumps(record))
    assert len({row for row, _ in leaderboard(tmp_path / "heads")}) == n_rows
