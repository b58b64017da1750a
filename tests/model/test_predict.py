import csv
import os
import re
import shutil
from itertools import zip_longest

import pytest
import torch

from dare_domainbed import load_model, load_predictions
from dare_domainbed.store.results import read_finished
from support import data
from support.commands import cli, refusal

pytestmark = [pytest.mark.domainbed, pytest.mark.slow]
ADAPTING = ["DARE-JIT", "Adaptive-probe", "T3A-probe"]
HEADS = ["DARE", "Ensemble-probe", *ADAPTING]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, tiny_backbone):
    """Images, and each head's folder beside its export."""
    root = tmp_path_factory.mktemp("predict")
    data.image_folder(root / "PACS", data.PACS_DOMAINS, ["ant", "bee", "cow"], each=8)
    flags = ["--pretrained", tiny_backbone["timm_backbone"], "--hparams", '{"timm_input_size": 32}']
    flags += ["--datasets", "PACS", "--data_dir", root, "--test_envs", 0, "--single_test_envs"]
    flags += ["--n_trials", 1, "--n_hparams", 1, "--algorithms", *HEADS]
    cli("fit-heads", *flags, "--output_dir", root / "heads")
    for head in [read_finished(path.parent) for path in root.glob("heads/*/done")]:
        folder = head.folder.rename(head.folder.with_name(head.job.algorithm))
        cli("export", folder, "--output", root / f"{folder.name}.safetensors")
    return root


def predict(model, *inputs, output):
    printed = cli("predict", model, *inputs, "--output", output)
    with output.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file)), printed


@pytest.mark.parametrize("name", HEADS)
def test_the_same_images_get_the_recorded_accuracy(fitted, tmp_path, name):
    stored = load_predictions(fitted / "heads" / name)
    tested = (stored.domain == 0) & (stored.split == "in")
    (tmp_path / "list.csv").write_text("\n".join(["Path", *stored.row_names[tested]]))
    os.environ["DOMAINBED_DIR"] = str(tmp_path)
    model = fitted / f"{name}.safetensors"
    rows, printed = predict(model, tmp_path / "list.csv", output=tmp_path / "labels.csv")
    assert list(rows[0]) == ["path", "label", "probability"]
    right = [row["label"] == row["path"].split("/")[-2] for row in rows]
    recorded = read_finished(fitted / "heads" / name).last.accuracy(0, "in")
    assert sum(right) / len(right) == recorded > 0.5
    confidence = torch.from_numpy(stored.logits[tested]).softmax(1).amax(1).tolist()
    assert [float(row["probability"]) for row in rows] == pytest.approx(confidence, abs=1e-3)
    assert ("these 20 image(s)" in printed.err) == (name in ADAPTING)
    if name != "Adaptive-probe":
        assert ("the head adapted" in printed.err) == (name in ADAPTING)


def test_a_head_that_stays_as_it_is_does_not_claim_to_have_adapted(fitted, tmp_path):
    image = fitted / "PACS" / "photo" / "ant" / "0.png"
    _, printed = predict(fitted / "Adaptive-probe.safetensors", image, output=tmp_path / "a.csv")
    assert "chose to stay as it is" in printed.err


def test_classes_that_no_input_got_are_named(fitted, tmp_path):
    model, photos = fitted / "DARE.safetensors", fitted / "PACS" / "photo"
    _, printed = predict(model, photos, output=tmp_path / "all.csv")
    assert "got the label" not in printed.err
    _, printed = predict(model, photos / "ant", photos / "bee", output=tmp_path / "two.csv")
    assert "none of these 16 image(s) got the label(s) cow." in printed.err
    _, printed = predict(model, photos / "ant", output=tmp_path / "few.csv")
    assert "got the label" not in printed.err


def test_a_manifest_with_a_few_labels_is_labelled_whole_and_scored_on_those(fitted, tmp_path):
    model, photos = fitted / "Adaptive-probe.safetensors", fitted / "PACS" / "photo"
    whole, _ = predict(model, photos, output=tmp_path / "whole.csv")
    true = [whole[0]["label"], whole[1]["label"], whole[2]["label"], whole[-1]["label"]]
    lines = [f"{row['path']},{label}" for row, label in zip_longest(whole, true, fillvalue="")]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *lines]))
    rows, printed = predict(model, tmp_path / "list.csv", output=tmp_path / "scored.csv")
    assert [row["probability"] for row in rows] == [row["probability"] for row in whole]
    assert re.search(r"all +4 +75\.0", printed.out)


def test_an_unreadable_image_is_named_and_costs_no_other_row(fitted, tmp_path):
    folder = shutil.copytree(fitted / "PACS" / "photo", tmp_path / "new")
    model = fitted / "DARE.safetensors"
    whole, _ = predict(model, folder, output=tmp_path / "whole.csv")
    (folder / "ant" / "0.png").write_bytes((folder / "ant" / "0.png").read_bytes()[:80])
    (folder / "ant" / "1.png").write_text("no picture")
    (folder / "dead.jpg").symlink_to("nowhere")
    (folder / "phone.heic").touch()
    rows, printed = predict(model, folder, folder / "cow" / "3.png", output=tmp_path / "some.csv")
    assert [(r["path"], r["label"]) for r in rows] == [(r["path"], r["label"]) for r in whole[2:]]
    assert all(f"{name} cannot be read" in printed.err for name in ("0.png", "1.png", "dead.jpg"))
    assert "22 of 25" in printed.out
    assert "phone.heic" in printed.err


def test_mistakes_are_refused_and_leave_no_file(fitted, tmp_path):
    model, image = fitted / "DARE.safetensors", fitted / "PACS" / "photo" / "ant" / "0.png"
    (tmp_path / "empty").mkdir()
    (tmp_path / "list.csv").write_text("file\na.png\n")
    for words, said in [
        ([model, tmp_path / "absent"], "does not exist"),
        ([model, tmp_path / "empty"], "has no images"),
        ([model, tmp_path / "list.csv"], "no header with the columns path"),
        ([model, model], "None of the images"),
        ([image, image], "no exported model"),
        ([fitted / "heads" / "DARE", image], "export"),
        ([fitted / "DARE-JIT.safetensors", image], "at least two"),
    ]:
        assert said in refusal("predict", *words, "--output", tmp_path / "out.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"empty", "list.csv"}
    assert "not be overwritten" in refusal("predict", model, image, "--output", model)


def test_adapting_gives_a_new_head(fitted):
    head = load_model(fitted / "DARE-JIT.safetensors").head
    features = torch.randn(9, head.in_features, generator=torch.Generator().manual_seed(0))
    before = head(features)
    assert not torch.allclose(head.adapt(features)(features), before)
    assert torch.equal(head(features), before)
