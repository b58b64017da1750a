"""A user's folder or manifest as a DomainBed dataset."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from torch.utils.data import Dataset

from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.images import open_rgb
from dare_domainbed.data.manifests import domains_of, list_own
from dare_domainbed.host.training.train_script import note_in_records
from dare_domainbed.notices import enforce
from dare_domainbed.patching import swapped
from dare_domainbed.store.job import Hparams


class ListedImages(Dataset):
    """Like torchvision's ImageFolder, but its labels come from the classes of all domains."""

    def __init__(self, images: Mapping[str, list[str]], classes: list[str], transform: Any) -> None:
        self.classes, self.transform = classes, transform
        self.samples = [(p, y) for y, name in enumerate(classes) for p in images.get(name, ())]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        return self.transform(open_rgb(path)), label


class _DomainNames:
    """Listed on first use, since a folder that is absent must not break DomainBed's import."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __get__(self, instance: Any, owner: type) -> list[str]:
        return domains_of(self.folder)


def dataset_class(datasets: Any, name: str, folder: Path) -> type:
    base = datasets.MultipleEnvironmentImageFolder

    def no_listing(path: str, transform: Any) -> Any:
        return SimpleNamespace(transform=transform, classes=())

    def init(self: Any, root: str, test_envs: list[int], hparams: Hparams) -> None:
        listing = list_own(folder)
        enforce(f for f in faults_of(name, listing, own=True) if f.level == "error")
        # The job's data_dir is ignored, so let it tell the leaderboard which folder this was.
        note_in_records("data_dir", str(folder))
        # DomainBed makes its transforms inside this constructor, so run it to be handed them.
        transforms = {}
        with swapped(datasets, "ImageFolder", no_listing), TemporaryDirectory() as empty:
            Path(empty, "domain").mkdir()
            for augment in (False, True):
                base.__init__(self, empty, [], augment, hparams)
                transforms[augment] = self.datasets[0].transform
        classes, augment = listing.classes, bool(hparams["data_augmentation"])
        self.datasets = [
            ListedImages(images, classes, transforms[augment and env not in test_envs])
            for env, images in enumerate(listing.images.values())
        ]
        self.num_classes, self.ENVIRONMENTS = len(classes), list(listing.images)

    members = {"__init__": init, "CHECKPOINT_FREQ": 300, "ENVIRONMENTS": _DomainNames(folder)}
    return type(name, (base,), members)
