"""Batches on their way to the trainer."""

import socket

import numpy as np
import pytest
import torch

from dsrun.loaders.parcels import Packer, Parcel
from dsrun.protocol import wire
from dsrun.protocol.channel import Channel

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


@pytest.fixture
def channels():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    signers = [wire.Signer(b"key", b"a", b"b", server=side) for side in (False, True)]
    return list(map(Channel, ends, signers))


def sent(parcel, channels):
    parcel.send(channels[0], {})
    return Parcel.receive(channels[1], channels[1].receive())


@pytest.mark.parametrize("name", TENSORS)
def test_tensors_arrive_as_they_were(name, channels):
    tensor, packer = TENSORS[name], Packer([])
    got = packer.unpack(sent(packer.pack(tensor), channels))
    torch.testing.assert_close(got, tensor, rtol=0, atol=0)
    assert got.requires_grad == tensor.requires_grad
    if name == "channels last":
        assert got.stride() == tensor.stride()


def test_large_arrays_stay_where_they_were_received(channels):
    packer = Packer([])
    parcel = sent(packer.pack([IMAGES, np.arange(5000)]), channels)
    tensor, array = packer.unpack(parcel)
    assert [tensor.data_ptr(), array.ctypes.data] == [b.ctypes.data for b in parcel.buffers[1:]]
    assert tensor.data_ptr() % 64 == 0
    assert array.flags.writeable


def test_a_pickle_that_was_not_signed_is_refused(channels):
    signed, other = Packer([]).pack(1), Packer([]).pack(2)
    with pytest.raises(ConnectionError, match="signature"):
        sent(Parcel(signed.digest, other.buffers), channels)
