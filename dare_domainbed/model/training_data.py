"""What `fit` learns from: features, or images under a pretrained network, with no DomainBed."""

from pathlib import Path

import numpy as np
import torch

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.features import DATAFRAME, Features
from dare_domainbed.data.folder_faults import check_images_of_a_model
from dare_domainbed.data.image_folders import Listing, files_under, is_image
from dare_domainbed.data.manifests import is_manifest, list_labelled, list_manifest, listed_paths
from dare_domainbed.data.tabular.csv_layout import column_key, find_header
from dare_domainbed.data.tabular.reading import read_table
from dare_domainbed.data.tabular.training import rows_with_labels
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host.backbones.trained import Trained
from dare_domainbed.model.inputs import Data
from dare_domainbed.model.model_file import ExportedModel
from dare_domainbed.model.portable import custom_model, portable
from dare_domainbed.networks.custom import is_custom, load_custom
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import abridged, warn
from dare_domainbed.sources.file import FileSource

DEFAULT_NETWORK = "vit_small_patch14_dinov2.lvd142m"
# A table with this many further columns holds features, even if it names its images too.
_MANY_COLUMNS = 10
_SHAPE = (3, 224, 224)  # That of DomainBed's folders of images.


class ImageSource(FeatureSource):
    """Its features come from an exported model, so that `predict` gets the very same."""

    seen_domains = ()

    def __init__(
        self, listing: Listing, network: str, input_size: int | None, device: torch.device
    ) -> None:
        self.listing = listing
        self.description = network
        self.input_size = input_size
        self.device = device
        self._custom = load_custom(network) if is_custom(network) else None
        if not self._custom:
            self._timm = TimmFeaturizer(timm_source(network), _SHAPE, input_size=input_size)

    def portable(self, head: Layer) -> ExportedModel:
        """Give the network with `head` on it, as a model."""
        classes = self.listing.classes
        if self._custom:
            return custom_model(self._custom, self.description, _SHAPE, head, classes)
        return portable(Trained(self._timm, head, _SHAPE), self.input_size, classes)

    def load(self) -> Features:
        classes = self.listing.classes
        blank = np.zeros((len(classes), 1 if self._custom else self._timm.n_outputs), np.float32)
        model = self.portable(Layer(blank, blank[:, 0]))
        network = ImageNetwork(model.featurizer, model.preprocess, self.device)
        X, readable = network.readable(self.listing.paths())
        labels, envs = [], []
        for env, of_domain in enumerate(self.listing.images.values()):
            for name, images in of_domain.items():
                labels += [classes.index(name)] * len(images)
                envs += [env] * len(images)
        present, domain = np.unique(np.array(envs)[readable], return_inverse=True)
        domain_names = np.array(list(self.listing.images))[present].tolist()
        return Features(X, np.array(labels)[readable], domain, classes, domain_names)


def _images_of_a_table(data: Data, columns: Columns, has_network: bool) -> Listing | None:
    """Give the images that a table lists, or None if it holds features."""
    required = {columns.label_name: "--label_column"}
    if columns.domain:
        required[columns.domain] = "--domain_column"
    header = find_header(data, required).names if isinstance(data, Path) else data.columns
    names = [column_key(str(name)) for name in header]
    usual = {"path", "", column_key(columns.label_name), column_key(columns.domain_name)}
    others = [name for name in names if name not in usual]
    if "path" not in names or (len(others) >= _MANY_COLUMNS and not has_network):
        return None
    table = read_table(data, required)
    if others and not has_network:
        first = "".join(listed_paths(table.take(np.arange(len(table)) == 0)))
        if not (is_image(first) and Path(first).is_file()):
            return None
        warn(
            f"{table.source} lists images, so its columns {abridged(others)} are not used. To "
            "learn from those instead, add --ignore_columns path."
        )
    return list_manifest(rows_with_labels(table, columns), columns)


def _images_of(data: Data, columns: Columns, has_network: bool) -> Listing | None:
    """Give the labelled images in `data`, or None if it holds features."""
    listing = None
    if isinstance(data, Path) and data.is_dir():
        listing = list_labelled(data)
    elif not (columns.ignore or columns.features) and (
        not isinstance(data, Path) or is_manifest(data)
    ):
        listing = _images_of_a_table(data, columns, has_network)
    return listing if listing and listing.paths() else None


def open_source(
    data: Data, network: str | None, input_size: int | None, columns: Columns, device: torch.device
) -> FileSource | ImageSource:
    """Check `data`, which is images or features, and give the source of its features."""
    if isinstance(data, Path) and not data.exists():
        raise UserError(f"{data} does not exist.")
    listing = _images_of(data, columns, has_network=bool(network))
    if listing is None:
        is_folder = isinstance(data, Path) and data.is_dir()
        if network or input_size or (is_folder and all(map(is_image, files_under(data)))):
            raise UserError(
                f"{data if isinstance(data, Path) else DATAFRAME} is no folder of "
                "domain/class/image or class/image, and no manifest with the columns path and "
                "label. Features need no --pretrained or timm_input_size."
            )
        return FileSource(data, columns, to_compare=False)
    names_columns = columns.label or columns.domain
    if columns.ignore or columns.features or (names_columns and not listing.is_from_a_table):
        flags = [f"--{option}" for option in columns.given_options() if option != "allow"]
        raise UserError(f"{' and '.join(flags)} can go with features, but not with these images.")
    if input_size and is_custom(network or ""):
        raise UserError(f"{network} has its own preprocessing, so remove timm_input_size.")
    check_images_of_a_model(listing, columns.allow)
    return ImageSource(listing, absolute_name(network or DEFAULT_NETWORK), input_size, device)
