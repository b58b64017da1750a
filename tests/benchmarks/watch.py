"""`status` on made-up sweeps of 10,000 runs: half done, 500 running and the rest queued."""

import tempfile
from pathlib import Path

from benchmarks.measure import fresh_process, show, timed
from dare_domainbed import status
from support.live_sweeps import live_sweep, record, run

N_RUNS = 10_000
N_RUNNING = 500


def main():
    runs = [run(name, algorithm=f"Method{name % 10}") for name in range(N_RUNS)]
    with tempfile.TemporaryDirectory() as folder, live_sweep(Path(folder), runs) as sweep:
        for name in range(N_RUNS // 2):
            sweep.finish(name, seconds=600)
        rows = []
        for n_records in (10, 200):
            records = [record(step) for step in range(n_records)]
            for name in range(N_RUNS // 2, N_RUNS // 2 + N_RUNNING):
                sweep.start(name, ago=300, records=records)
            look, found = timed(lambda: status(folder), repeats=3)
            assert len(found.running) == N_RUNNING
            assert found.seconds_left
            command, gigabytes, _ = fresh_process("-m", "dare_domainbed", "status", folder)
            rows.append([n_records, look, command, gigabytes])
    show(["records of a running job", "one look (s)", "the command (s)", "memory (GB)"], rows)


if __name__ == "__main__":
    main()
