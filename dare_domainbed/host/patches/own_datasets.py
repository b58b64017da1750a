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

FOLDER = "dare_folder"  # The attribute of a dataset's class that says which folder it reads.


class ListedImages(Dataset):
    """Like torchvision's ImageFolder, but its labels come from the classes of all domains."""

    def __init__(self, images: Mapping[str, list[str]], classes: list[str], transform: Any) -> None:
        self.classes = classes
        self.transform = transform
        self.samples: list[tuple[str, int]] = []
        for label, name in enumerate(classes):
            self.samples += [(path, label) for path in images.get(name, ())]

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


def _no_listing(path: str, transform: Any) -> Any:
    return SimpleNamespace(transform=transform, classes=())


def _stock_transform(datasets: Any, dataset: Any, augment: bool, hparams: Hparams) -> Any:
    """Give the transform that DomainBed makes in its constructor, by running that on nothing."""
    with swapped(datasets, "ImageFolder", _no_listing), TemporaryDirectory() as empty:
        Path(empty, "domain").mkdir()
        datasets.MultipleEnvironmentImageFolder.__init__(dataset, empty, [], augment, hparams)
    return dataset.datasets[0].transform


def dataset_class(datasets: Any, name: str, folder: Path) -> type:
    """Make the class of DomainBed's kind that reads this folder or manifest."""

    def init(self: Any, root: str, test_envs: list[int], hparams: Hparams) -> None:
        listing = list_own(folder)
        findings = faults_of(name, listing, own=True)
        enforce(finding for finding in findings if finding.level == "error")
        # The job's data_dir is ignored, so let it tell the leaderboard which folder this was.
        note_in_records("data_dir", str(folder))
        plain = _stock_transform(datasets, self, False, hparams)
        augmenting = _stock_transform(datasets, self, True, hparams)
        classes = listing.classes
        self.datasets = []
        for env, images in enumerate(listing.images.values()):
            augments = hparams["data_augmentation"] and env not in test_envs
            self.datasets.append(ListedImages(images, classes, augmenting if augments else plain))
        self.num_classes = len(classes)
        self.ENVIRONMENTS = list(listing.images)

    members = {
        "__init__": init,
        "CHECKPOINT_FREQ": 300,  # As for PACS.
        "ENVIRONMENTS": _DomainNames(folder),
        FOLDER: folder,
    }
    return type(name, (datasets.MultipleEnvironmentImageFolder,), members)
