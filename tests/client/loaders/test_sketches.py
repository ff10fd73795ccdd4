import collections
import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from dsrun.client.loaders import sketches

NOISE = np.random.default_rng(0).normal(size=300_000).astype(np.float32)


@dataclasses.dataclass
class Box:
    corners: object


def fields(one, other):
    return ["".join(path) for path in sketches.differences(sketches.of(one), sketches.of(other))]


def changed(array, place, value):
    copy = array.copy()
    copy[place] = value
    return copy


@pytest.mark.parametrize(
    "one, other",
    [
        (NOISE, np.nextafter(NOISE, 9)),
        (torch.tensor(NOISE).bfloat16(), torch.tensor(NOISE * 1.001).bfloat16()),
        (float(NOISE[0]), float(np.nextafter(NOISE[0], 9))),
        ([0.1 + 0.2], [0.3]),
        (changed(NOISE, 5, np.nan), changed(NOISE, 5, np.nan)),
        (torch.eye(3).to_sparse(), torch.eye(3).to_sparse()),
        (np.zeros(0), np.zeros(0)),
        ({"a", "b"}, {"b", "a"}),
    ],
)
def test_what_is_as_good_as_the_same(one, other):
    assert fields(one, other) == []


@pytest.mark.parametrize(
    "one, other, field",
    [
        ({"x": NOISE}, {"x": changed(NOISE, 299_000, NOISE[299_000] + 0.01)}, "['x']"),
        ([NOISE[:64]], [NOISE[63::-1]], "[0]"),
        (NOISE, changed(NOISE, 5, np.inf), ""),
        (np.float32([1e6]), np.float32([1e6 + 1]), ""),
        (1.7e9 + 0.1, 1.7e9 + 0.2, ""),
        (torch.ones(2), torch.ones(2).double(), ".dtype"),
        (torch.ones(2, 1), torch.ones(1, 2), ".shape"),
        (Box([1, "a"]), Box([1, "b"]), ".corners"),
        (collections.OrderedDict(a=1), {"a": 1}, " (type)"),
        (Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2), "[4]"),
    ],
)
def test_what_differs_is_named(one, other, field):
    assert fields(one, other) == [field]
