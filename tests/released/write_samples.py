"""Has the installed dsrun store one of each thing: `python -m tests.released.write_samples FOLDER`.

It loads no state. What is to follow one comes from the run that saved it, or from the local run.
"""

import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tensorflow as tf

from dsrun import dds
from tests.released.loaders import LOADERS
from tests.released.streams import STREAMS, take
from tests.support import running_service
from tests.support.data import in_parallel

KEY = bytes(range(32))


def of_stream(stream, config):
    ranks = stream.send(config)
    if not stream.length:
        in_parallel(take, ranks)
    iterators = in_parallel(iter, ranks)
    seen = in_parallel(lambda pair: take(*pair), zip(iterators, stream.steps))
    states = [rank.state_dict() for rank in ranks]
    if stream.length:
        rest = take(stream.build(), stream.length)
        count = len(rest) - len(seen[0])
        for row in seen[0]:
            if row in rest:  # Or else it is from a worker whose first positions lie further on.
                rest.remove(row)
        return {"states": states, "epochs": [stream.arranged([rest[:count]])]}
    epochs = [stream.arranged(in_parallel(take, each)) for each in (iterators, ranks)]
    return {"states": states, "epochs": epochs}


def of_loader(loader):
    list(loader)
    iterator = iter(loader)
    list(itertools.islice(iterator, 5))
    return {"state": loader.state_dict(), "epochs": [list(iterator), list(loader)]}


def of_checkpoint(config, folder):
    (sent,) = STREAMS["records, ordered"].send(config)
    take(iterator := iter(sent), 7)
    tf.train.Checkpoint(data=iterator).write(str(folder / "checkpoint"))
    return take(iterator)


def write_states(folder):
    with running_service(".", 2) as service:
        config = service.config
        streams = {name: of_stream(stream, config) for name, stream in STREAMS.items()}
        loaders = {name: of_loader(build(config)) for name, build in LOADERS.items()}
        after_checkpoint = {"rest": of_checkpoint(config, folder)}
    for name, entries in (
        ("streams", streams),
        ("loaders", loaders),
        ("checkpoint", after_checkpoint),
    ):
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_service(folder):
    """The service starts from a work directory with KEY, so that no sample holds a secret."""
    (work := Path("work").absolute()).mkdir()
    seed = {"version": 1, "key": KEY.hex(), "ports": {}, "workers": {}, "encrypt": True}
    (work / "service.json").write_text(json.dumps(seed))
    with running_service(".", 2, "--encrypt", "--work-dir", work) as service:
        address = service.config.dispatcher_addresses[0]
        dataset_id, _ = dds.register_dataset(tf.data.Dataset.range(3), address)
        (folder / "dataset-id.txt").write_text(f"{dataset_id}\n")
        shutil.copy(service.path, folder)
        shutil.copytree(work, folder / "work")


if __name__ == "__main__":
    (target := Path(sys.argv[1]).absolute()).mkdir()
    os.environ["DSRUN_NETWORK_INTERFACE"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_states(target)
        write_service(target)
