"""The reading of a job's later lines, which share its values, judged by reading each line alone."""

import json
import math
import random

import pytest

from dare_domainbed.store.parsing import NoRecord, Parser
from support.fake_sweeps import record

VALUES = 0, 1, 0.5, 2.0, 1.5, -1, True, None, "0.5", math.nan, 1e20, {"rows": 3}
NEW_KEYS = "epoch", "nll", "env4_out_acc", "dare_fit", "head_converged", "uses_test_inputs", "f1"


def outcome(parser, line):
    try:
        return parser.parse(line)
    except NoRecord as fault:
        return str(fault)


@pytest.mark.parametrize("seed", range(5))
def test_a_line_means_the_same_whatever_came_before_it(seed):
    draw, parser, extra = random.Random(seed), Parser(), {}
    for step in range(400):
        if draw.random() < 0.1:
            extra = {draw.choice(NEW_KEYS): draw.choice((0, 1, 0.5))}
        line = record("ERM", [0], step, lambda *_: draw.random(), draw=step // 50) | extra
        if draw.random() < 0.3:
            line[draw.choice(sorted(line.keys() - {"epoch"}))] = draw.choice(VALUES)
        if draw.random() < 0.05:
            del line[draw.choice(sorted(line))]
        text = json.dumps(line, sort_keys=True).encode()
        assert outcome(parser, text) == outcome(Parser(), text)
