"""A training job's own layer, where its features were stored by a release that did not keep it."""

from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Arrays
from dare_domainbed.host.backbones.trained import networks_in, read_checkpoint
from dare_domainbed.networks.names import split_name
from dare_domainbed.store.records import Record, has_users_algorithm

_NOT_KEPT = (
    "its own layer was not kept with its features; run fit-heads on it with a new --output_dir, "
    "and give that folder too"
)


def _lacks_its_weights(record: Record) -> bool:
    """Say whether the local weights that the job started from, and is rebuilt with, are gone."""
    network = record.inputs.network
    return bool(network) and not Path(split_name(network)[1]).exists()


def own_layer(checkpoint: Path, record: Record, n_features: int) -> Arrays:
    """Find the layer in the checkpoint. A user's algorithm is not run, so it must have but one."""
    saved = read_checkpoint(checkpoint, None)
    if not has_users_algorithm(record) and not _lacks_its_weights(record):
        possible = networks_in(saved, checkpoint)
        if possible.in_doubt:
            raise UserError(_NOT_KEPT)
        return possible.networks[0].head.arrays
    state = saved["model_dict"]
    shape = (saved["model_num_classes"], n_features)
    layers = {}
    for key, weight in state.items():
        if key.endswith(".weight") and weight.shape == shape:
            bias = state.get(key.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
            arrays = {"weight": weight.float().numpy(), "bias": bias.float().numpy()}
            # ERM holds its one classifier under two names.
            layers[arrays["weight"].tobytes(), arrays["bias"].tobytes()] = arrays
    if len(layers) != 1:
        raise UserError(_NOT_KEPT)
    return next(iter(layers.values()))
