"""The distributions of the draws beside torchvision's, and which transforms are known."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms

from dare_domainbed.loading.draws import COLOUR_STEPS, draw_augmentation
from dare_domainbed.loading.recipes import UnknownData, recipe_of
from support import photos

TRANSFORM = photos.augmenting_transform()
CROP, FLIP, JITTER, GREY = TRANSFORM.transforms[:4]
N = 3000
LEAST_P = 1e-3


def draws(height=227, width=227):
    return [draw_augmentation(recipe_of(TRANSFORM), height, width, f"0 {n}") for n in range(N)]


def measures(boxes):
    top, left, height, width = np.array(boxes).T
    return top, left, height, width, height * width, width / height


# In the third, half of the crops fall back to the middle. In the last, all do.
@pytest.mark.parametrize("size", [(227, 227), (375, 500), (700, 400), (100, 901)], ids=str)
def test_crops_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    picture = torch.empty(0, *size)
    theirs = [CROP.get_params(picture, CROP.scale, CROP.ratio) for _ in range(N)]
    ours = [choices.box for choices in draws(*size)]
    for our_values, their_values in zip(measures(ours), measures(theirs), strict=True):
        assert stats.ks_2samp(our_values, their_values, method="asymp").pvalue > LEAST_P


def test_colours_have_torchvisions_distribution_and_any_order():
    torch.manual_seed(0)
    ranges = [getattr(JITTER, name) for name in COLOUR_STEPS]
    theirs = np.array([JITTER.get_params(*ranges)[1:] for _ in range(N)])
    ours = [dict(choices.colours) for choices in draws()]
    for column, name in enumerate(COLOUR_STEPS):
        factors = [colours[name] for colours in ours]
        assert stats.ks_2samp(factors, theirs[:, column]).pvalue > LEAST_P
    orders = Counter(map(tuple, ours))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > LEAST_P


def test_flips_and_greys_have_their_chances_and_all_choices_are_independent():
    table = []
    for choices in draws():
        factors = [factor for _, factor in sorted(choices.colours)]
        table.append([choices.flip, choices.grey, choices.box.width, *factors])
    table = np.array(table)
    for column, step in enumerate((FLIP, GREY)):
        assert stats.binomtest(int(table[:, column].sum()), N, step.p).pvalue > LEAST_P
    with_the_next_image = np.hstack([table[:-1], table[1:]])
    correlations = np.corrcoef(with_the_next_image.T) - np.eye(14)
    assert np.abs(correlations).max() < 4 / np.sqrt(N)


class OwnFlip(transforms.RandomHorizontalFlip):
    pass


@pytest.mark.parametrize(
    ("first_steps", "reason"),
    [
        ([transforms.Resize((224, 224)), CROP], "Resize, RandomResizedCrop"),  # As in WILDS.
        ([CROP, JITTER, FLIP], "ColorJitter, RandomHorizontalFlip"),
        ([CROP, OwnFlip()], "OwnFlip"),
        ([transforms.RandomResizedCrop(224)], "smaller"),
        ([transforms.Resize(224)], "proportions"),
        ([transforms.Resize((8, 8), transforms.InterpolationMode.BICUBIC)], "bilinear"),
        ([], "steps ToTensor"),
    ],
)
def test_other_transforms_are_unknown(first_steps, reason):
    with pytest.raises(UnknownData, match=reason):
        recipe_of(transforms.Compose([*first_steps, *TRANSFORM.transforms[-2:]]))
