"""Records every packet that passes the test hosts' switch."""

import contextlib
import subprocess
import sys
import tempfile

_RECORDER = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 1 << 28)  # SO_RCVBUFFORCE
print(file=sys.stderr, flush=True)
while b"end of the capture" not in (packet := tap.recv(1 << 20)):
    sys.stdout.buffer.write(packet)
assert tap.getsockopt(263, 6, 8)[4:] == bytes(4), "Packets were dropped."  # PACKET_STATISTICS
"""
_END = "import socket; socket.socket(type=2).sendto(b'end of the capture', ('%s', 9))"


@contextlib.contextmanager
def capturing(cluster):
    """The result has the packets once the block has ended."""
    argv, packets = (
        cluster.a.links[0][1].argv(sys.executable, "-c", _RECORDER, root=True),
        bytearray(),
    )
    with (
        tempfile.TemporaryFile() as file,
        subprocess.Popen(argv, stdout=file, stderr=subprocess.PIPE) as recorder,
    ):
        recorder.stderr.readline()
        try:
            yield packets
        finally:
            cluster.a.run(sys.executable, "-c", _END % cluster.b.address)
            assert recorder.wait(30) == 0, recorder.stderr.read()
        file.seek(0)
        packets += file.read()
