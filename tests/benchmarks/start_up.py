"""What the start-up file costs a Python process that has nothing to do with DomainBed."""

import re
import statistics
import subprocess
import sys


def microseconds():
    report = subprocess.run([sys.executable, "-X", "importtime", "-c", ""], capture_output=True)
    return int(re.search(rb"(\d+) \| +_dare_domainbed_hook", report.stderr)[1])


if __name__ == "__main__":
    print(f"{statistics.median(microseconds() for _ in range(21)) / 1000:.2f} ms")
