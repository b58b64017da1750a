"""Averaging rows in groups, so that no array of a fitted head holds a training row.

Copies of a row count once, since the mean of five copies is the row. No two groups share a row,
since overlapping means could be solved for the rows.
"""

import numpy as np

GROUP_SIZE = 5
"""The fewest rows that a stored centre, knot or class mean averages."""

# Neighbours are sought among this many rows at a time. That bounds the cost, and it makes the
# groups of a small target about as tight as those of a large training set.
_GROUPS_PER_POOL = 50
# Distances that differ only by rounding must not choose between two neighbours.
_DECIMALS_OF_A_DISTANCE = 4


def _groups_in_pool(rows: np.ndarray) -> list[np.ndarray]:
    """Join the first free row with its nearest free rows, until all rows are in groups."""
    centred = rows.astype(np.float64) - rows.mean(0)
    squares = np.square(centred).sum(1)
    distances = (squares[:, None] + squares - 2 * centred @ centred.T) / rows.shape[1]
    distances = distances.round(_DECIMALS_OF_A_DISTANCE)
    free = np.arange(len(rows))
    groups = []
    while len(free):
        nearest = np.argsort(distances[free[0], free], kind="stable")[:GROUP_SIZE]
        groups.append(free[nearest])
        free = np.delete(free, nearest)
    return groups


def neighbour_groups(rows: np.ndarray, groups_per_pool: int = _GROUPS_PER_POOL) -> np.ndarray:
    """Give the row numbers of groups of neighbours, as (groups, `GROUP_SIZE`).

    `rows` must be distinct and in random order. The last few are left out if they fill no group.
    """
    n_grouped = len(rows) - len(rows) % GROUP_SIZE
    pool_size = groups_per_pool * GROUP_SIZE
    groups = []
    for start in range(0, n_grouped, pool_size):
        pool = rows[start : min(start + pool_size, n_grouped)]
        for group in _groups_in_pool(pool):
            groups.append(start + group)
    return np.array(groups, int).reshape(-1, GROUP_SIZE)


def groups_within_classes(rows: np.ndarray, classes: np.ndarray, most: int) -> list[np.ndarray]:
    """Give the row numbers of up to `most` groups of neighbours, each of one class.

    No class has one to four rows outside its groups, since those would follow from the class's
    mean less its groups' means. `rows` must be distinct and in random order, and so are the groups.
    """
    grouped_share = min(GROUP_SIZE * most / len(rows), 1)
    groups = []
    for code in np.unique(classes):
        members = np.flatnonzero(classes == code)
        n_grouped = GROUP_SIZE * int(grouped_share * len(members) / GROUP_SIZE)
        # A class gets its share of a pool, so that its groups are as tight as a target's.
        groups_per_pool = max(round(_GROUPS_PER_POOL * len(members) / len(rows)), 2)
        of_class = list(members[neighbour_groups(rows[members[:n_grouped]], groups_per_pool)])
        if of_class and len(members) - n_grouped < GROUP_SIZE:
            of_class[-1] = np.append(of_class[-1], members[n_grouped:])
        groups += of_class
    return sorted(groups, key=min)


def averaged_column(column: np.ndarray) -> np.ndarray:
    """Replace each cell by the mean of its group of cells that are next in size.

    The cells must be those of at least `GROUP_SIZE` distinct rows. The last group takes the rest.
    """
    order = np.argsort(column, kind="stable")
    ascending = column[order]
    starts = GROUP_SIZE * np.arange(len(column) // GROUP_SIZE)
    sizes = np.diff(starts, append=len(column))
    means = np.add.reduceat(ascending.astype(np.float64), starts) / sizes
    # Rounding must not turn a run of equal cells into two values.
    means = means.clip(ascending[starts], ascending[starts + sizes - 1])
    averaged = np.empty_like(column)
    averaged[order] = means.repeat(sizes)
    return averaged


def class_groups(class_means: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
    """Give each class the number of its group, which is its own unless it has too few rows.

    A small class joins the class whose mean is nearest, and both then store their common mean.
    Hiding the small one's alone would not do: it follows from the others and the columns' means.
    """
    groups = np.arange(len(class_sizes))
    for code in np.argsort(class_sizes, kind="stable"):
        members = groups == groups[code]
        while class_sizes[members].sum() < GROUP_SIZE and not members.all():
            distances = np.square(class_means - class_means[code]).sum(1)
            distances[members] = np.inf
            groups[members] = groups[distances.argmin()]
            members = groups == groups[code]
    return groups
