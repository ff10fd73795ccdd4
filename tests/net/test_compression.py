"""Shorter forms give back the same bits, and are chosen only where the link is slow enough."""

import numpy as np
import pytest
import torch

import dsrun.frameworks.pytorch.tensor_codec as tensor_codec
from dsrun.net import codec, compression
from dsrun.net.compression import Compressor

DICE = np.random.default_rng(0)
BYTES = DICE.integers(0, 256, (6, 3, 96, 80), np.uint8)
MEAN, STD = (
    np.array(v, np.float32)[:, None, None] for v in ([0.48, 0.45, 0.4], [0.22, 0.23, 0.25])
)
PHOTOS = (BYTES / np.float32(255) - MEAN) / STD
NOISE = DICE.normal(size=PHOTOS.shape).astype(np.float32)


def spoilt(*values):
    photos = PHOTOS.copy()
    for number, value in enumerate(values):
        photos[number, :, 10:30, 5:40] = value
    return photos


def sent(encoded, bytes_per_s=1e6, compressor=None):
    """The buffers as the receiver has them, and the share of their bytes that has crossed."""
    compressor = compressor or Compressor("auto", is_local=False)
    compressor.link_s_per_byte, crossed, buffers = 1 / bytes_per_s, 0, []
    for buffer, length in zip(compressor.apply(*encoded), encoded.layout.lengths):
        data = np.frombuffer(b"".join(buffer if type(buffer) is list else [buffer]), np.uint8)
        crossed += len(data)
        whole = np.empty(length, np.uint8)
        buffers.append(compression.expand(data, whole) if len(data) < length else data.copy())
    return encoded._replace(buffers=buffers), crossed / encoded.size_bytes


ARRAYS = {
    "photos": (PHOTOS, 0.26),
    "channels last": (PHOTOS.transpose(0, 2, 3, 1), 0.26),
    "one photo": (PHOTOS[0], 0.29),
    "clips": (PHOTOS.reshape(2, 3, 3, 96, 80).transpose(0, 2, 1, 3, 4), 0.26),
    "small photos": (PHOTOS.reshape(6, 3, 120, 8, 8).transpose(0, 2, 1, 3, 4), 0.26),
    "flat": (BYTES.reshape(-1) / np.float32(127.5) - 1, 0.26),
    "doubles": (BYTES / 255, 0.13),
    "halves": (PHOTOS.astype(np.float16), 0.55),
    "erased": (spoilt(0, DICE.normal(size=(20, 35))), 0.33),
    "no numbers": (spoilt(np.nan, -np.inf, -0.0, 1e38), 0.39),
    "noise": (NOISE, 1),
    "noise after photos": (np.concatenate([PHOTOS[:1], NOISE]), 1),
    "tokens": (DICE.integers(-100, 50_000, (8, 1024)), 0.26),
    "more tokens": (DICE.integers(0, 200_000, (8, 1024)), 0.51),
    "masks": (DICE.integers(0, 200, (8, 64, 64), np.int32), 0.26),
    "large integers": (DICE.integers(2**64 - 200, 2**64 - 1, 9000, np.uint64), 0.13),
    "widest range": (DICE.integers(-(2**63), 2**63 - 1, 9000), 1),
    "across zero": (DICE.integers(-(2**31) + 9, 2**31 - 9, 9000), 0.51),
    "swapped bytes": (PHOTOS.astype(">f4"), 1),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_bit_for_bit_in_fewer_bytes(name):
    array, most = np.ascontiguousarray(ARRAYS[name][0]), ARRAYS[name][1]
    arrived, share = sent(codec.encode_arrays([array]))
    assert codec.decode_arrays(arrived, [array.dtype])[0].tobytes() == array.tobytes()
    assert share <= most


@pytest.mark.parametrize(
    "batch",
    [
        PHOTOS,
        torch.from_numpy(PHOTOS),
        torch.from_numpy(PHOTOS).contiguous(memory_format=torch.channels_last),
        tensor_codec.Stack(list(torch.from_numpy(PHOTOS))),
        codec.Frozen(torch.from_numpy(PHOTOS), is_copied=True),
    ],
    ids=["array", "tensor", "channels last", "stacked on the way", "in a chunk"],
)
def test_a_loaders_batch_is_coded_as_an_array_is(batch):
    arrived, share = sent(codec.ObjectCodec().encode(batch))
    assert np.asarray(codec.ObjectCodec().decode(arrived)).tobytes() == PHOTOS.tobytes()
    assert share < 0.26


def test_a_table_takes_in_values_that_its_first_batch_lacked():
    compressor, grey = Compressor("auto", is_local=False), (BYTES // 4 + 100) / np.float32(255)
    for array in grey, BYTES / np.float32(255), grey * 0.77, NOISE, grey:
        arrived, share = sent(codec.encode_arrays([array]), compressor=compressor)
        assert arrived.buffers[0].tobytes() == array.tobytes()
        assert share < 0.26 or array.min() != 0


@pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])
def test_zeros_stay_where_the_level_beside_them_first_occurs_later(last):
    values = DICE.integers(0, 256, (9, 3, 301, 301))  # Odd lengths, in several blocks.
    values[:-1][values[:-1] == 127] = 128
    photos = (values - np.float32(127.25)) / np.float32(60)
    photos[-2, :, :9] = 0
    photos = np.ascontiguousarray(photos.transpose(0, 2, 3, 1) if last else photos)
    arrived, share = sent(codec.encode_arrays([photos]))
    assert (arrived.buffers[0].tobytes() == photos.tobytes(), share < 0.27) == (True, True)


@pytest.mark.parametrize(
    ("data", "bytes_per_s", "is_local", "compresses"),
    [
        (np.zeros(200_000, np.uint8), 1e6, False, True),
        (np.zeros(200_000, np.uint8), 1e12, False, False),
        (np.zeros(200_000, np.uint8), 1e6, True, False),
        (BYTES, 1e6, False, False),
        (PHOTOS, 1e12, False, False),
    ],
)
def test_auto_compresses_only_where_data_and_link_gain(data, bytes_per_s, is_local, compresses):
    compressor = Compressor("auto", is_local=is_local)
    assert (sent(codec.encode_arrays([data]), bytes_per_s, compressor)[1] < 1) == compresses
