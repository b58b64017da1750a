import pytest
import torch
from torch import nn

from dare_domainbed.errors import UserError
from dare_domainbed.host.backbones.tracing import network_and_head


class Normalising(nn.Module):
    def __init__(self, featurizer):
        super().__init__()
        self.featurizer, self.classifier = featurizer, nn.Linear(3, 2)

    def predict(self, inputs):
        features = self.featurizer(inputs)
        features /= features.norm(dim=1, keepdim=True)
        return self.classifier(features)


@torch.no_grad()
def test_what_predict_does_in_place_belongs_to_the_network():
    algorithm, inputs = Normalising(nn.Linear(3, 3)), torch.eye(3)
    network, _ = network_and_head(algorithm, [3])
    torch.testing.assert_close(algorithm.classifier(network(inputs)), algorithm.predict(inputs))


def test_a_featurizer_that_uses_the_batch_is_refused():
    with pytest.raises(UserError, match="depends on the rest of the batch"):
        network_and_head(Normalising(nn.BatchNorm1d(3, track_running_stats=False)), [3])
