"""Is copied into a project. Prints which host has made each sample, and what that has read there.

Its arguments are "torch" or "tf", and a folder of data. It reads until `HOSTS` have all served.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path


def sample(index):
    import settings

    time.sleep(0.02)
    seen = (
        settings.SCALE * index,
        Path(sys.argv[2], "label").read_text(),
        Path("tracked").read_text(),
    )
    # Checks pass over a field that never repeats.
    return json.dumps(seen), f"{socket.gethostname()} {os.urandom(8).hex()}"


class Samples:
    __len__, __getitem__ = staticmethod(lambda: 10**5), staticmethod(sample)


def with_torch():
    import torch

    return torch.utils.data.DataLoader(Samples(), None, num_workers=1)


def with_tensorflow():
    import tensorflow as tf

    import dsrun

    def load(index):
        return tf.numpy_function(lambda n: sample(int(n)), [index], [tf.string] * 2, stateful=False)

    sent = dsrun.send_to_data_service(tf.data.Dataset.range(10**5).map(load))
    return ([part.decode() for part in pair] for pair in sent.as_numpy_iterator())


if __name__ == "__main__":
    makers, wanted = [], set(os.environ["HOSTS"].split())
    deadline = time.monotonic() + float(os.environ.get("PATIENCE_S", 240))
    for index, (seen, maker) in enumerate(
        (with_torch if sys.argv[1] == "torch" else with_tensorflow)()
    ):
        makers.append(maker.split()[0])
        scaled, *texts = json.loads(seen)
        if (wanted <= set(makers) and index > 3) or time.monotonic() > deadline:
            break
    assert wanted <= set(makers)
    print("RESULT", json.dumps([makers[0], scaled // index, *texts]))
