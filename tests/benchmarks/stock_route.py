"""A job of DARE in DomainBed's own script beside one of ERM: its time, memory and save.

Name the folder that holds all of PACS. Each job takes one default interval of 300 steps, and so
has two checkpoints. `hparams` may follow as JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import fresh_process, show

SMALL = {"timm_backbone": "resnet18.a1_in1k", "timm_input_size": 64, "loader_workers": 0}
# A finished job removes its saves, so note each one's size as it is written.
JOB = """
import sys
from dare_domainbed.host.training import wrapper
from dare_domainbed.host.training.resume import files
write = files.write
def noting(folder, header, snapshot):
    write(folder, header, snapshot)
    print("save", files.save_file(folder, header.step).stat().st_size)
files.write = noting
wrapper.train(["resume"], sys.argv[1:])
"""


def job(algorithm, data_dir, hparams):
    with tempfile.TemporaryDirectory() as folder:
        flags = {"dataset": "PACS", "data_dir": data_dir, "algorithm": algorithm, "steps": 301}
        flags |= {"hparams": json.dumps(hparams), "output_dir": folder}
        seconds, peak, printed = fresh_process("-c", JOB, *(f"--{k}={v}" for k, v in flags.items()))
        last = json.loads(Path(folder, "results.jsonl").read_text().splitlines()[-1])
    save = int(printed.rpartition("save ")[2].split()[0])
    rows = last["args"].get("dare_fit", {}).get("rows")
    return [algorithm, seconds, seconds - 300 * last["step_time"], peak, f"{save / 1e6:.2f}", rows]


if __name__ == "__main__":
    hparams = {**SMALL, **json.loads(sys.argv[2] if sys.argv[2:] else "{}")}
    rows = [job(name, Path(sys.argv[1]).expanduser(), hparams) for name in ("ERM", "DARE")]
    show(["job", "s", "s outside its steps", "peak GB", "save, MB", "rows of the head"], rows)
