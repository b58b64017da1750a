"""The quick checks on a folder of DomainNet's size."""

import itertools
import os
import tempfile
from pathlib import Path

from benchmarks.measure import fresh_process, show, timed
from dare_domainbed.checks import datasets
from dare_domainbed.checks.context import Preflight

DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")


def main():
    with tempfile.TemporaryDirectory() as name:
        for domain, label in itertools.product(DOMAINS, range(345)):
            folder = Path(name, "domain_net", domain, f"class{label}")
            folder.mkdir(parents=True)
            (folder / "0.jpg").touch()
            for number in range(1, 290):
                os.link(folder / "0.jpg", folder / f"{number}.jpg")
        needs = Preflight(["DomainNet"], Path(name))
        seconds, _ = timed(lambda: list(datasets.folders(needs)))
        whole, _, _ = fresh_process("-m", "dare_domainbed", "doctor", "--data_dir", name)
    files = sum(needs.listings["DomainNet"].counts().values())
    show(["files", "data checks, s", "all of doctor, s"], [[files, seconds, whole]])


if __name__ == "__main__":
    main()
