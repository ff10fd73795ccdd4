"""Batches on their way to the trainer."""

import collections
import concurrent.futures
import socket

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from dsrun.frameworks.pytorch.runner import collation
from dsrun.frameworks.pytorch.runner.collation import collate
from dsrun.frameworks.pytorch.tensor_codec import Stack
from dsrun.net import authentication, codec
from dsrun.net.channel import Channel
from dsrun.net.codec import Encoded, ObjectCodec
from dsrun.net.messages.data import SplitMade

IMAGES = torch.rand(4, 3, 32, 32)
TENSORS = {
    "large": IMAGES,
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 3),
    "bool": IMAGES > 0.5,
    "bfloat16": IMAGES.bfloat16(),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "channels last": IMAGES.contiguous(memory_format=torch.channels_last),
    "part": IMAGES[1:3],
    "with gaps": IMAGES[..., ::2],
    "expanded": torch.ones(1).expand(5),
    "sparse": torch.eye(3).to_sparse(),
    "with gradient": torch.ones(2, requires_grad=True),
}


@pytest.fixture(autouse=True)
def as_in_a_runner(monkeypatch):
    monkeypatch.setattr(collation, "_default_rules", {})
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, default_collate_fn_map[torch.Tensor])
    collation.stack_in_own_memory()


@pytest.fixture
def channels():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    signers = [
        authentication.Signer.derive(b"key", b"a", b"b", is_server=side) for side in (False, True)
    ]
    return list(map(Channel, ends, signers))


def sent(encoded, channels):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # The socket may not hold it all.
        pool.submit(channels[0].send, SplitMade(encoded.layout, 0.0), encoded.buffers)
        assert channels[1].readable(30)
        return codec.read(channels[1], channels[1].receive(SplitMade).layout)


@pytest.mark.parametrize("name", TENSORS)
def test_tensors_arrive_as_they_were(name, channels):
    tensor, objects = TENSORS[name], ObjectCodec()
    got = objects.decode(sent(objects.encode(tensor), channels))
    torch.testing.assert_close(got, tensor, rtol=0, atol=0)
    assert got.requires_grad == tensor.requires_grad
    if name == "channels last":
        assert got.stride() == tensor.stride()


def test_large_arrays_stay_where_they_were_received(channels):
    objects = ObjectCodec()
    encoded = sent(objects.encode([IMAGES, np.arange(5000)]), channels)
    tensor, array = objects.decode(encoded)
    assert [tensor.data_ptr(), array.ctypes.data] == [b.ctypes.data for b in encoded.buffers[1:]]
    assert tensor.data_ptr() % 64 == 0
    assert array.flags.writeable


def test_a_pickle_that_was_not_signed_is_refused(channels):
    signed, other = ObjectCodec().encode(1), ObjectCodec().encode(2)
    with pytest.raises(ConnectionError, match="signature"):
        ObjectCodec().decode(sent(Encoded(signed.layout, other.buffers), channels))


def array(number, dtype=np.float32):
    return np.random.default_rng(number).uniform(0, 2, (3, 224, 224)).astype(dtype)


def tensor(number):
    return torch.tensor(array(number))


Pair = collections.namedtuple("Pair", "image label")
SAMPLES = {
    "array": array,
    "bytes": lambda n: array(n, np.uint8),
    "bool array": lambda n: array(n) > 1,
    "Fortran order": lambda n: np.asfortranarray(array(n)),
    "small": lambda n: np.arange(n, n + 5),
    "tensor": tensor,
    "bfloat16": lambda n: tensor(n).bfloat16(),
    "complex": lambda n: tensor(n) * 1j,
    "conjugate": lambda n: (tensor(n) * 1j).conj(),
    "permuted": lambda n: tensor(n).permute(1, 2, 0),
    "one channel, at an offset": lambda n: tensor(n)[1:2],
    "one pixel": lambda n: tensor(n).reshape(-1, 1, 1),
    "with gradient": lambda n: tensor(n).requires_grad_(),
    "types differ": lambda n: array(n, np.float64 if n % 2 else np.float32),
    "arrays and tensors": lambda n: tensor(n) if n % 2 else array(n),
    "nested": lambda n: {"x": (array(n), [tensor(n + 9), n / 2], f"{n}"), "name": f"{n}", "n": n},
    "named tuple": lambda n: Pair(array(n), n),
    "empty": lambda n: ((), [], {}),
}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
        assert got.requires_grad == expected.requires_grad
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for pair in zip(got, expected):
            assert_same(*pair)
    else:
        assert got == expected


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_arrive_as_torch_collates_them(name, size, channels):
    samples, objects = list(map(SAMPLES[name], range(size))), ObjectCodec()
    encoded = objects.encode(collate(samples))
    received = sent(encoded, channels)
    assert_same(objects.decode(received), default_collate(samples))
    assert sum(map(len, received.buffers)) == encoded.size_bytes


@pytest.mark.parametrize(
    "samples",
    [
        [array(0), array(1)[:2].copy()],
        [(array(0), 1), (array(1),)],
        [{"x": array(0)}, {"y": array(1)}],
        [array(0).astype(str)],
        [array(0).astype(">f4")],
        [],
    ],
    ids=["shapes", "lengths", "keys", "text", "byte order", "none"],
)
def test_what_torch_can_not_collate_gets_its_error(samples):
    with pytest.raises((RuntimeError, LookupError, TypeError, ValueError)) as torchs:
        default_collate(samples)
    with pytest.raises(torchs.type) as ours:
        collate(samples)
    assert str(ours.value) == str(torchs.value)


def test_large_samples_are_sent_from_where_they_are():
    samples = [(n, array(n)) for n in range(3)]
    _, parts = ObjectCodec().encode(collate(samples)).buffers
    assert [part.ctypes.data for part in parts] == [image.ctypes.data for _, image in samples]


def test_a_mapped_file_is_read_before_sending_begins(tmp_path):
    array(0).tofile(tmp_path / "image")
    mapped = np.asarray(np.memmap(tmp_path / "image", np.float32))
    for sample in mapped, torch.from_numpy(mapped):
        assert not isinstance(collate([sample]), Stack)


def test_a_dataset_can_still_resize_a_tensor_that_was_sent():
    kept = tensor(0)
    ObjectCodec().encode(collate([kept]))
    assert kept.resize_(4, 224, 224).shape == (4, 224, 224)


def test_a_users_rule_for_default_collate_is_followed(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, np.ndarray, lambda batch, **_: len(batch))
    assert collate([{"x": array(0)}, {"x": array(1)}]) == {"x": 2}


def test_a_tensor_that_is_received_into_torchs_memory_has_that_storage():
    """torch guards pinned memory during a copy to the device only through its own storage."""
    sent, objects = (
        torch.arange(90_000.0).reshape(300, -1).to(torch.bfloat16),
        codec.ObjectCodec(),
    )
    layout, (data, (values,)) = objects.encode(sent)
    memory = torch.tensor(np.frombuffer(values, np.uint8))
    arrived = objects.decode(codec.Encoded(layout, [data, memory.numpy()]))
    assert torch.equal(arrived, sent)
    assert arrived.untyped_storage()._cdata == memory.untyped_storage()._cdata
