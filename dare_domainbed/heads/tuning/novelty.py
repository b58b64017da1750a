"""How new a target is to a head, which decides how far the head adapts to it."""

import numpy as np

from dare_domainbed.heads.feature_map import FeatureMap, radial
from dare_domainbed.heads.tuning.grouping import GROUP_SIZE, neighbour_groups
from dare_domainbed.heads.tuning.self_training import sample_of

# A target that overlaps the training rows this much is adapted to wholly, and not at all.
_OVERLAP_RANGE = (0.3, 0.8)
_SIMILARITY_OF_COPIES = 1 - 1e-4


def novelty(rows: np.ndarray, training_rows: np.ndarray) -> float:
    """Give 1 if the rows are of a new domain, and 0 if they are mostly of the training domains.

    Among as many rows of each, a row's nearest neighbour is a training row half of the time if
    both come from one distribution, and never if they are far apart.
    """
    rows = sample_of(rows, len(training_rows) + 1)
    if len(rows) < 2 or not len(training_rows):
        return 1.0
    to_target = radial(rows, rows)
    to_target[to_target > _SIMILARITY_OF_COPIES] = 0
    to_training = radial(rows, training_rows[: len(rows) - 1])
    overlap = 2 * np.mean(to_training.max(1) > to_target.max(1))
    return float(np.interp(overlap, _OVERLAP_RANGE, [1, 0]))


def novelty_to_map(feature_map: FeatureMap, mapped: np.ndarray) -> float:
    """Give the `novelty` of a target's mapped rows, judged by the centres of the map.

    A mean of rows is nearer to everything than a row is, so the target is averaged as the centres
    were. A target that fills no group gets 0, since a head that followed it would hold its rows.
    """
    centres = feature_map.centres[0]
    rows = mapped[:, : centres.shape[1]]
    if feature_map.holds_rows:
        return novelty(rows, centres)
    all_views = mapped[:, : len(feature_map.shift)]
    distinct: dict[bytes, np.ndarray] = {}
    for number in np.random.default_rng(0).permutation(len(rows)):
        distinct[all_views[number].tobytes()] = rows[number]
        if len(distinct) == GROUP_SIZE * (len(centres) + 1):
            break
    if len(distinct) < GROUP_SIZE:
        return 0.0
    sample = np.array(list(distinct.values()))
    return novelty(sample[neighbour_groups(sample)].mean(1), centres)
