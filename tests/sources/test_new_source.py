"""The proof of the design: a source that the package has never heard of gets its row."""

import numpy as np
import pytest

from dare_domainbed.data.digits import rotated_digits
from dare_domainbed.data.features import Features
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.probing.request import SplitPlan
from dare_domainbed.probing.run import Fitting
from dare_domainbed.probing.search import HeadRow, Search
from support.commands import leaderboard


class Pixels(FeatureSource):
    description = "raw pixels"
    seen_domains = ()

    def load(self):
        domains = enumerate(rotated_digits())
        parts = [Features(x.reshape(len(y), -1), y, np.full(len(y), e)) for e, (x, y) in domains]
        return Features.joined(parts)


@pytest.mark.domainbed
def test_a_new_source_gets_a_row_of_the_leaderboard(tmp_path):
    jobs = SplitPlan(n_trials=1, pairs=False).jobs("DebugDigits", {})
    Fitting(Pixels(), Search([HeadRow("Pixel-probe", "ERM-probe")], 2), tmp_path).run(jobs)
    assert leaderboard(tmp_path)["Pixel-probe", "Avg"] > 60
