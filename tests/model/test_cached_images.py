"""`fit` and `predict` on images, each of which goes through a network once."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import ExifTags, Image
from torchvision import transforms

from dare_domainbed import AdaptiveProbe, load_features, load_model
from dare_domainbed.data.images import open_rgb
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.store import image_cache
from support import data, tables
from support.commands import cli, leaderboard, refusal

SIZE = ("--hparams", '{"timm_input_size": 32}')
ONCE = ("--single_test_envs", "--n_trials", 1, "--n_hparams", 1, "--algorithms", "ERM-probe")
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TRANSFORM = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor(), IMAGENET])


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    os.environ["DARE_DOMAINBED_CACHE"] = str(tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def network(tiny_backbone):
    return "--pretrained", tiny_backbone["timm_backbone"], *SIZE


@pytest.fixture
def passes(monkeypatch):
    """Gives the number of images since the last call, less the picture that names the network."""
    sizes, forward, cache = [], ImageNetwork._forward, ImageNetwork._cache
    monkeypatch.setattr(
        ImageNetwork, "_forward", lambda n, x: sizes.append(len(x)) or forward(n, x)
    )
    monkeypatch.setattr(ImageNetwork, "_cache", lambda n: sizes.append(-1) or cache(n))
    return lambda: sum(sizes.pop() for _ in sizes[:])


def by_model(paths):
    """The commands' own features, since a last bit can change how the head tunes itself."""
    model = load_model("model")
    return ImageNetwork(model.featurizer, model.preprocess).readable(list(map(str, paths)))[0]


def by_timm(tiny_backbone, paths):
    model = timm.create_model("test_resnet").eval()
    model.load_state_dict(safetensors.torch.load_file(tiny_backbone["timm_backbone"].split("=")[1]))
    model.reset_classifier(0)
    normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    transform = transforms.Compose([*TRANSFORM.transforms[:2], normalize])
    return model(torch.stack([transform(open_rgb(path)) for path in paths])).detach().numpy()


@pytest.mark.pacs
@pytest.mark.slow
def test_photos_are_labelled_from_the_other_domains_as_the_estimator_does(network, tiny_backbone):
    old = sorted(path for path in data.REAL.glob("PACS/*/*/*") if path.parts[-3] != "photo")
    columns = {
        "path": old,
        "label": [p.parts[-2] for p in old],
        "domain": [p.parts[-3] for p in old],
    }
    cli("fit", tables.write(Path("old.csv"), columns), *network, "--output", "model")
    cli("predict", "model", data.REAL / "PACS" / "photo", "--output", "out.csv")
    found = tables.read(Path("out.csv"))
    X = by_model(found["path"])
    head = AdaptiveProbe().fit(by_model(old), columns["label"], columns["domain"])
    np.testing.assert_array_equal(head.adapt(X).predict(X), found["label"])
    np.testing.assert_allclose(X, by_timm(tiny_backbone, found["path"]), rtol=1e-3, atol=1e-6)


def test_labels_name_images_from_here_or_from_their_own_folder(network, passes):
    root = data.image_folder(Path("images"), each=8)
    assert "cannot be known" in cli("fit", root / "a", *network, "--output", "model").out
    cli("predict", "model", root / "b", "--suggest", 3, "--output", ask := Path("sub/ask.csv"))
    paths = tables.read(ask)["path"]
    labels = [*(Path(path).parent.name for path in paths), "dog"]
    tables.write(ask, {"path": [*paths, "../images/c/dog/0.png"], "label": labels})
    cli("predict", "model", root / "b", "--labels", ask, "--output", "out.csv")
    assert passes() == 16 + 16 + 1

    found, old = tables.read(Path("out.csv")), sorted(root.glob("a/*/*"))
    X, known = by_model(found["path"]), [*paths, "images/c/dog/0.png"]
    head = AdaptiveProbe().fit(by_model(old), [path.parent.name for path in old])
    head = head.adapt(X, labelled=(by_model(known), labels))
    expected = np.where(np.isin(found["path"], paths), 1, head.predict_proba(X).max(1))
    np.testing.assert_allclose(np.array(found["probability"], float), expected, atol=0.01)
    ask.write_text("path,label\ngone.png,dog")
    assert "gone.png" in refusal("predict", "model", root / "b", "--labels", ask, "--output", "no")


def test_a_manifests_domains_are_adapted_to_apart_and_its_columns_carried(network):
    paths = sorted(data.image_folder(Path("images")).glob("[bc]/*/*"))
    tables.write(Path("old.csv"), {"path": paths, "label": [path.parent.name for path in paths]})
    cli("fit", "old.csv", *network, "--head", "T3A-probe", "--output", "model")
    columns = {"path": paths, "note": range(24), "Domain": [path.parts[1] for path in paths]}
    cli("predict", "model", tables.write(Path("new.csv"), columns), "--output", "both.csv")
    cli("predict", "model", "images/c", "--output", "c.csv")
    both = tables.read(Path("both.csv"))
    assert list(both)[3:] == ["note", "domain"]
    assert both["probability"][12:] == tables.read(Path("c.csv"))["probability"]


@pytest.mark.domainbed
@pytest.mark.filterwarnings("ignore")
def test_three_commands_share_the_cache_but_not_what_they_read_differently(network, passes):
    root = data.image_folder(Path("PACS").absolute(), data.PACS_DOMAINS)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    Image.open(turned := root / "art_painting/cat/0.png").copy().save(turned, exif=exif)
    cli("fit", root, *network, "--head", "Ensemble-probe", "--output", "model")
    assert passes() == 48
    cli("predict", "model", shutil.copytree(root / "photo", "copy"), "--output", "out.csv")
    heads = ("fit-heads", *network, *ONCE, "--data_dir", ".", "--datasets")
    cli(*heads, "PACS", "--output_dir", "stock")
    cli(*heads, root, "--output_dir", "own")
    assert passes() == 0
    stock, own = (
        load_features(*Path(n).glob("_dare/features/*-0.safetensors")).X for n in ("stock", "own")
    )
    assert (stock != own).any(1).tolist() == [True, *[False] * 47]
    assert ("ERM-probe", "photo") in leaderboard("own", flags=["--datasets", root])


class Pooling(torch.nn.Module):
    def __init__(self, pool=torch.mean, scale=1.0):
        super().__init__()
        self.pool, self.scale = pool, torch.nn.Parameter(torch.tensor(scale))

    def forward(self, images):
        return self.scale * self.pool(images, (1, 2))


def features(module=None, transform=TRANSFORM):
    paths = list(map(str, sorted(Path("images").glob("*/*/*"))))
    X, module = ImageNetwork(module or Pooling(), transform).readable(paths)[0], module or Pooling()
    expected = module(torch.stack([transform(open_rgb(path)) for path in paths])).detach()
    np.testing.assert_allclose(X, expected, atol=1e-6)


def test_another_image_network_or_preprocessing_is_never_served_old_features(passes):
    root = data.image_folder(Path("images"), "a")
    for options in [
        {},
        {"module": Pooling(scale=1.0001)},
        {"module": Pooling(torch.amax)},
        {"transform": transforms.Compose(TRANSFORM.transforms[:2])},
    ]:
        for expected in (12, 0):
            features(**options)
            assert passes() == expected
    Image.new("RGB", (20, 20), "red").save(root / "a/cat/0.png")
    features()
    assert passes() == 1


def test_a_damaged_or_unwritable_cache_changes_no_feature(passes):
    data.image_folder(Path("images"), "a")
    features()
    [file] = Path("cache").glob("features/*/*")
    content, middle = file.read_bytes(), file.stat().st_size // 2
    for damaged in (content[:middle], content[:middle] + b"1234" + content[middle + 4 :], b""):
        passes()
        file.write_bytes(damaged)
        features()
        assert passes() == 12
        [new] = set(file.parent.iterdir()) - {file}
        new.unlink()
    os.environ["DARE_DOMAINBED_CACHE"] = str(file)
    features()


def test_the_cache_forgets_what_was_used_longest_ago(passes, monkeypatch):
    data.image_folder(Path("images"), "a")
    features(), features(Pooling(scale=2.0))
    files = list(Path("cache").glob("features/*/*"))
    (theirs := Path("cache/features/mine/pacs.npz")).parent.mkdir()
    theirs.write_text("results")
    for file in (*files, theirs):
        os.utime(file, (0, 0))
    monkeypatch.setattr(image_cache, "MAX_BYTES", 2.5 * files[0].stat().st_size)
    passes()
    for scale, expected in [(1.0, 0), (3.0, 12), (1.0, 0), (3.0, 0), (2.0, 12)]:
        features(Pooling(scale=scale))
        assert passes() == expected
    assert len(list(Path("cache").glob("features/*/*"))) == 3
    assert theirs.exists()
