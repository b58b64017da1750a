"""CPU seconds to fit the self-tuned heads on embeddings, here and in another installation.

Give the other installation's `python`, and then any features files of the test data. The two take
turns, and each one's least time counts.
"""

import subprocess
import sys

from benchmarks.measure import show
from support import data

FILES = "pacs_resnet18", "pacs_resnet50", "office31_resnet18", "digits_resnet18"
FILES += "reviews_minilm", "crisis_minilm"
HEADS, TURNS = ("EnsembleProbe", "AdaptiveProbe"), 1
FIT = f"""
import sys, time, numpy as np, dare_domainbed
file = np.load(sys.argv[1])
rows = (file["domain"] > 0) & (np.arange(len(file["y"])) % 5 > 0)
problem = file["X"][rows].astype("f4"), file["y"][rows], file["domain"][rows]
dare_domainbed.AdaptiveProbe().fit(*(part[::40] for part in problem[:2]))  # Imports are not timed.
for name in {HEADS}:
    start = time.process_time()
    getattr(dare_domainbed, name)().fit(*problem)
    print(time.process_time() - start)
"""


def seconds(python, name):
    command = [python, "-I", "-B", "-W", "ignore", "-c", FIT, data.REAL / f"{name}.npz"]
    return list(map(float, subprocess.check_output(command).split()))


def main(other, *names):
    rows = []
    for name in names or FILES:
        turns = [seconds(other, name) + seconds(sys.executable, name) for _ in range(TURNS)]
        least = list(map(min, zip(*turns, strict=True)))
        for head, theirs, ours in zip(HEADS, least, least[len(HEADS) :], strict=False):
            rows.append([name, head, theirs, ours, ours / theirs])
    show(["file", "head", "other, s", "this, s", "ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
