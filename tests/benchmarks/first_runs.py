"""What a new user runs first, as whole commands."""

import tempfile
from pathlib import Path

from benchmarks.measure import fresh_process, show
from support import data

QUICKSTART = Path(__file__).parents[2] / "sweeps" / "quickstart.toml"


def main(folder):
    job = "--algorithm", "DARE", "--dataset", "DebugDigits", "--data_dir", folder
    commands = [
        ("demo", 90, ["dare_domainbed", "demo"]),
        ("a default job", 60, ["domainbed.scripts.train", *job, "--output_dir", folder / "job"]),
        ("quickstart", 300, ["dare_domainbed", "launch", QUICKSTART, "--output_dir", folder / "q"]),
    ]
    features = "--features", data.REAL / "pacs_resnet18.npz", "--single_test_envs"
    for head in ("Ensemble-probe", "Adaptive-probe"):
        flags = *features, "--algorithms", head, "--output_dir", folder / head
        commands.append((f"{head} on PACS", 300, ["dare_domainbed", "fit-heads", *flags]))
    rows = [(name, fresh_process("-m", *words)[0], target) for name, target, words in commands]
    show(["command", "s", "target, s"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
