"""A ResNet-50's steps in DomainBed's own script, with each loader. `benchmarks.gpu` runs this."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.measure import show
from dare_domainbed.host import modules
from dare_domainbed.host.patches.networks import without_downloads
from dare_domainbed.loading.budget import job_cores
from support import card, data, photos, stock

_GRAIN = 8  # Noise of this many levels makes a smooth picture's file about as large as a photo's.


def _write_pacs(data_dir, side, each):
    generator = np.random.RandomState(0)
    for domain in data.PACS_DOMAINS:
        for name in ("cat", "dog"):
            folder = data_dir / "PACS" / domain / name
            folder.mkdir(parents=True)
            for number in range(each):
                smooth = np.asarray(photos.blotches(side, side, generator.randint(2**31)))
                grainy = smooth + generator.normal(0, _GRAIN, (side, side, 1))
                picture = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
                picture.save(folder / f"{number}.jpg", quality=90)


def _measured(data_dir, hparams, steps):
    """Give a step's mean milliseconds after the first, and the share of the time spent waiting."""
    flags = {"data_dir": data_dir, "steps": steps, "checkpoint_freq": steps}
    with without_downloads():
        script = stock.train(data_dir / hparams["loader"], "ERM", "PACS", hparams, **flags)
    last = script["results"]
    script["save_checkpoint"].__globals__.clear()  # This stops its loaders' workers at once.
    return round(1000 * last["step_time"]), f"{last['data_wait_share']:.0%}"


def time_steps():
    """The network has random weights, and every hparam but the loader is DomainBed's default."""
    sides, each, steps, hparams = (227, 1000), 60, 301, {}
    if not card.is_real():
        sides, each, steps = (48,), 3, 2
        hparams = {"timm_backbone": "test_resnet", "timm_input_size": 32}
        hparams |= {"batch_size": 2, "loader_workers": 0}
    network = hparams.get("timm_backbone", "a ResNet-50")
    print(f"ERM trains {network} for {steps} steps, with {job_cores()} cores.\n")
    modules.load("datasets")
    rows = []
    for side in sides:
        with TemporaryDirectory() as folder, card.real_or_stand_in():
            _write_pacs(Path(folder), side, each)
            for loader in ("stock", "fast"):
                figures = _measured(Path(folder), {**hparams, "loader": loader}, steps)
                rows.append([side, loader, *figures])
    show(["images' side", "loader", "ms a step", "time waited"], rows)
