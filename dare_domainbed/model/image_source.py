"""A folder or a manifest of images under a pretrained network, with no DomainBed."""

import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host.backbones.trained import Trained
from dare_domainbed.model.model_file import ExportedModel
from dare_domainbed.model.portable import custom_model, portable
from dare_domainbed.networks.custom import is_custom, load_custom
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import enforce

_SHAPE = (3, 224, 224)  # That of DomainBed's folders of images.


class ImageSource(FeatureSource):
    """Its features come from an exported model, so that `predict` gets the very same."""

    seen_domains = ()

    def __init__(
        self, listing: Listing, network: str, input_size: int | None, device: torch.device
    ) -> None:
        self.device = device
        enforce(faults_of("The images", listing, own=True, to_compare=False))
        self.listing, self.description, self.input_size = listing, network, input_size
        self._custom = load_custom(network) if is_custom(network) else None
        if not self._custom:
            self._timm = TimmFeaturizer(timm_source(network), _SHAPE, input_size=input_size)

    def portable(self, head: Layer) -> ExportedModel:
        classes = self.listing.classes
        if self._custom:
            return custom_model(self._custom, self.description, _SHAPE, head, classes)
        return portable(Trained(self._timm, head, _SHAPE), self.input_size, classes)

    def load(self) -> Features:
        classes, paths = self.listing.classes, self.listing.paths()
        blank = np.zeros((len(classes), 1 if self._custom else self._timm.n_outputs), np.float32)
        model = self.portable(Layer(blank, blank[:, 0]))
        X, kept = ImageNetwork(model.featurizer, model.preprocess, self.device).readable(paths)
        codes = [
            (classes.index(name), env)
            for env, of_domain in enumerate(self.listing.images.values())
            for name, images in of_domain.items()
            for _ in images
        ]
        y, envs = np.array(codes)[kept].T
        present, domain = np.unique(envs, return_inverse=True)
        return Features(
            X, y, domain, classes, np.array(list(self.listing.images))[present].tolist()
        )
