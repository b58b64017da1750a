"""What a launched sweep gives by default: one network for a row and its heads, and every metric."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dare_domainbed import export, load_model, load_predictions
from dare_domainbed.data.splits import split_domains
from dare_domainbed.errors import UserError
from dare_domainbed.model import export as export_module
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.results import read_finished
from support import data, stock
from support.commands import cli, leaderboard
from support.judged_metrics import judged
from support.planned import launch_in_this_process

pytestmark = pytest.mark.domainbed
ONE_RUN = 'output_dir = "runs"\nn_trials = 1\nn_hparams = 1\ntest_envs = [0]\n'
PLUGIN = """
from domainbed.algorithms import ERM
from dare_domainbed import register_algorithm

class Mine(ERM):
    def predict(self, x):
        return self.classifier(self.featurizer(x){more})

register_algorithm("Mine", Mine, {{}})
"""


def launch_own(folder, classes, tiny_backbone, more=""):
    """Launch the algorithm `Mine` of the plugin `mine` on the dataset `Bugs`, all in `folder`."""
    data.image_folder(folder / "images", ["day", "dusk", "night"], classes, each=5)
    (folder / "mine.py").write_text(PLUGIN.format(more=more))
    (folder / "spec.toml").write_text(
        f'{ONE_RUN}plugins = ["mine"]\ndatasets = ["Bugs"]\nsteps = 4\ncheckpoint_freq = 2\n'
        'algorithms = ["Mine", "ERM-probe"]\nbackbones = ["Mine"]\n'
        f'backbone = "{tiny_backbone["timm_backbone"]}"\n[folders]\nBugs = "images"\n'
        "[hparams]\ntimm_input_size = 32\nloader_workers = 0\nbatch_size = 4\n"
    )
    launch_in_this_process(folder / "spec.toml")
    return folder / "runs"


def training_job(sweep):
    [checkpoint] = sweep.glob("*/model.pkl")
    return read_finished(checkpoint.parent)


def test_each_call_binds_a_name_to_its_own_sweeps_folder(tmp_path, tiny_backbone):
    plain = launch_own(tmp_path / "a", ["ant", "bee"], tiny_backbone)
    scaled = launch_own(tmp_path / "b", ["cat", "dog", "elk"], tiny_backbone, more=" * 2")
    cell = {"algorithm": "Mine+ERM-probe", "test_env": "day"}
    assert export(plain, output=tmp_path / "first", **cell).model.classes == ["ant", "bee"]
    with pytest.raises(UserError, match="its predict does more"):
        export(scaled, output=tmp_path / "second", **cell)
    assert export(training_job(plain).folder, output=tmp_path / "third").model.classes[0] == "ant"
    # These heads lie apart from the launch that names the plugin.
    heads = tmp_path / "heads"
    flags = ["--backbones", "Mine", "--algorithms", "ERM-probe", "--n_hparams", 1]
    cli("fit-heads", "--input_dir", plain, "--output_dir", heads, *flags)
    assert export(heads, output=tmp_path / "fourth", **cell).model.classes == ["ant", "bee"]


@pytest.mark.parametrize("layer_was_kept", [True, False])
def test_an_algorithm_of_ones_own_has_metrics_with_no_plugin(
    tmp_path, tiny_backbone, layer_was_kept
):
    sweep = launch_own(tmp_path, ["ant", "bee", "cat"], tiny_backbone)
    result = training_job(sweep)
    model = export(result.folder, output=tmp_path / "model").model
    (tmp_path / "mine.py").write_text("raise SystemExit('The plugin ran.')")
    sys.modules.pop("mine", None)
    if not layer_was_kept:
        shutil.rmtree(sweep / "_dare" / "outputs")
    found = load_predictions(result.folder)
    tested = found.split == "in"
    with torch.no_grad():
        logits = model(torch.stack([model.preprocess(file) for file in found.row_names[tested]]))
    np.testing.assert_allclose(found.logits[tested], logits, atol=0.05)
    probabilities = torch.from_numpy(found.logits[tested]).double().softmax(1).numpy()
    for metric in ("macro_f1", "nll"):
        cell = leaderboard(sweep, flags=["--metric", metric])["Mine", "day"]
        assert cell == pytest.approx(judged(metric, found.y[tested], probabilities), abs=1e-3)


def test_an_edit_that_changes_the_predictions_is_named(tmp_path, tiny_backbone):
    job = training_job(launch_own(tmp_path, ["ant", "bee", "cat"], tiny_backbone)).folder
    plugin = tmp_path / "mine.py"
    trained = plugin.read_text()
    harmful = trained.replace("self.featurizer(x)", "self.featurizer(x) * -100")
    plugin.write_text(harmful)
    export(job, output=tmp_path / "from the stored copy")
    shutil.rmtree(job.parent / "_dare" / "code")
    plugin.write_text(trained.replace("(ERM):", "(ERM):\n    unused = 1"))
    export(job, output=tmp_path / "harmless")
    plugin.write_text(harmful)
    with pytest.raises(UserError, match="The code of Mine has changed"):
        export(job, output=tmp_path / "other")


def test_of_two_exports_to_one_name_the_second_is_refused(tmp_path, monkeypatch):
    job = tmp_path / "job"
    stock.train(job, steps=1)
    output = tmp_path / "model.safetensors"
    build = export_module.model_of_source

    def build_while_another_writes(*arguments):
        output.write_text("the other's")
        return build(*arguments)

    monkeypatch.setattr(export_module, "model_of_source", build_while_another_writes)
    with pytest.raises(UserError, match="will not be overwritten"):
        export(job, output=output)
    assert output.read_text() == "the other's"


@pytest.mark.pacs
@pytest.mark.filterwarnings("ignore:PACS. it has")
def test_erm_and_its_heads_share_one_network_and_export_their_scores(tmp_path, tiny_backbone):
    (tmp_path / "spec.toml").write_text(
        'output_dir = "runs"\nn_trials = 1\nn_hparams = 2\ntest_envs = [0]\nbackbone_draws = 1\n'
        f'datasets = ["PACS"]\ndata_dir = "{data.REAL}"\n'
        'algorithms = ["ERM", "ERM-probe", "DARE"]\n'
        f'backbone = "{tiny_backbone["timm_backbone"]}"\nsteps = 7\ncheckpoint_freq = 3\n'
        "[hparams]\ntimm_input_size = 32\nloader_workers = 0\nbatch_size = 8\nlr = 0.01\n"
        "data_augmentation = false\n"
    )
    y = np.tile(np.repeat(range(7), 15), 4)
    splits = split_domains(np.repeat(range(4), 105), trial=0)
    rarest = np.bincount(np.concatenate([y[split.out_rows] for split in splits[1:]])).argmin()

    def spoil_the_last_step(optimizer, *_):
        bias = optimizer.param_groups[0]["params"][-1]
        if optimizer.state[bias]["step"] == 7:
            bias.data[rarest] = 1e3

    with register_optimizer_step_post_hook(spoil_the_last_step):
        launch_in_this_process(tmp_path / "spec.toml")
    sweep = tmp_path / "runs"
    job = training_job(sweep)
    best = checkpoint_files.selected(job.records)
    assert best is not job.last  # Else the last step would pass too.
    cells = leaderboard(sweep)
    found = load_predictions(job.folder)
    files, labels = found.row_names[found.split == "in"], found.y[found.split == "in"]
    networks = []
    for row in ("ERM", "ERM-probe", "DARE"):
        exported = export(sweep, algorithm=row, test_env="A", output=tmp_path / row)
        assert exported.checkpoint == job.folder / checkpoint_files.step_file(best.step)
        model = load_model(exported.output)
        with torch.no_grad():
            logits = model(torch.stack([model.preprocess(Path(file)) for file in files]))
        assert 100 * np.mean(logits.argmax(1).numpy() == labels) == pytest.approx(cells[row, "A"])
        networks.append(model.featurizer.state_dict())
    torch.testing.assert_close(networks[1], networks[0], rtol=0, atol=0)
    torch.testing.assert_close(networks[2], networks[0], rtol=0, atol=0)
