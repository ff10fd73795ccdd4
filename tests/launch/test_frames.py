from hypothesis import given, settings
from hypothesis import strategies as st

from dsrun.launch.node.frames import Decoder, Frame, encode

TAGS = [b"[1,%d]<stdout>:", b"[1,%d]<stdout>: ", b"[prterun-vm-86@1,%d]<stdout>: "]
PAYLOADS = st.binary(max_size=40) | st.sampled_from([b"[1,0]<stdout>:", encode("exit", b"1")])


@settings(deadline=None)
@given(st.lists(st.lists(PAYLOADS), min_size=2, max_size=3), st.sampled_from(TAGS), st.data())
def test_frames_survive_any_interleaving_by_mpiexec(sent, tag, data):
    unsent = {rank: b"".join(encode("stdout", p) for p in some) for rank, some in enumerate(sent)}
    mixed = b""
    while waiting := [rank for rank in unsent if unsent[rank]]:
        rank, count = data.draw(st.sampled_from(waiting)), data.draw(st.integers(1, 90))
        read, unsent[rank] = unsent[rank][:count], unsent[rank][count:]
        mixed += b"".join(tag % rank + line for line in read.splitlines(keepends=True))

    decoder = Decoder(None)
    frames = [f for at in range(0, len(mixed), 7) for f in decoder.feed(mixed[at : at + 7])]
    assert [[f.payload for f in frames if f.rank == rank] for rank in range(len(sent))] == sent


def test_other_text_is_a_note():
    assert Decoder(None).feed(b"no such host\n\n") == [Frame(None, "note", b"no such host")]
