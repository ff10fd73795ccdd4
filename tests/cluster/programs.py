"""A trainer that takes orders: each line of input is `[function, arguments]`, in JSON."""

import itertools
import json
import logging
import os
import socket
import sys
import time

import grpc
import tensorflow as tf

import dsrun

_dataset = None
_open_epoch = _batches = iter(())
_warnings = []


class _KeepWarnings(logging.Handler):
    def emit(self, record):
        _warnings.append(record.getMessage())


def numbered(rows):
    """Each row with the name of the host that made it."""

    def with_host(row):
        # A path that depends on the row can't be read ahead of time, by the trainer.
        return row, tf.io.read_file(tf.where(row < 0, "", "/run/hostname"))

    return tf.data.Dataset.range(rows).map(with_host)


def begin(config, rows, ordered=False):
    global _dataset
    _dataset = dsrun.send_to_data_service(numbered(rows), config, ordered=ordered)
    begin_again()


def forget():
    """Drop what would wait for a service that is about to end."""
    global _dataset, _open_epoch, _batches
    _dataset, _open_epoch, _batches = None, iter(()), iter(())


def begin_again():
    """The next epoch of the same dataset."""
    global _open_epoch
    _open_epoch = iter(_dataset)


class _Samples:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.03)
        # Checks pass over a field that never repeats.
        return index, f"{socket.gethostname()} {os.urandom(4).hex()}"


def begin_loader(config):
    """One of torch's own, offloaded."""
    global _batches
    import torch

    import dsrun.torch

    dsrun.torch.offload(config, local_workers=0)
    _batches = iter(torch.utils.data.DataLoader(_Samples(), 2, num_workers=2))


def take_batches(count):
    batches = itertools.islice(_batches, count)
    rows = (row for indices, texts in batches for row in zip(indices.tolist(), texts))
    return [(index, text.split()[0]) for index, text in rows]


def marked_epochs(config, halves, code):
    """Each way to read. Workers join the `halves` in the data, and `code` is in what they run."""

    def marked(row):
        return tf.strings.join([halves[0], tf.where(row < 0, code, halves[1])])

    class Marked:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return code.upper() if index < 0 else halves[1] + halves[0]

    dataset = tf.data.Dataset.range(50).map(marked)
    sent = [dsrun.send_to_data_service(dataset, config, ordered=way) for way in (True, False)]
    rows = [row.numpy().decode() for each in sent for row in each]
    return sorted(
        {
            *rows,
            *(
                row
                for batch in dsrun.DataLoader(Marked(), 2, compute_config=config)
                for row in batch
            ),
        }
    )


def noisy_epoch(config, ordered):
    """The rows whose 40 KB arrived as they are made locally."""
    dataset = tf.data.Dataset.range(300).map(
        lambda row: (row, tf.random.stateless_uniform([10_000], [row, 0]))
    )
    local = dict(dataset.as_numpy_iterator())
    sent = dsrun.send_to_data_service(dataset, config, ordered=ordered)
    return [int(row) for row, noise in sent.as_numpy_iterator() if (noise == local[row]).all()]


def through_dds(config):
    os.environ["DSRUN_CONFIG"] = config
    try:
        return sorted(
            {int(n) for n in dsrun.dds.maybe_distribute_dataset(tf.data.Dataset.range(5))}
        )
    finally:
        del os.environ["DSRUN_CONFIG"]


def workers(config):
    """Those that are up, by a coordinator that answers."""
    status = dsrun.TfDataServiceConfig.read(config, True, timeout=60).compute_client().status()
    return [worker for worker in status["workers"] if worker["state"] == "up"]


def warnings():
    """What dsrun has warned of since the last call."""
    return [_warnings.pop(0) for _ in range(len(_warnings))]


def take(count=None):
    return [[int(row), host.numpy().decode()] for row, host in itertools.islice(_open_epoch, count)]


def stock_epoch(dispatcher, rows):
    """With TensorFlow alone, and so without the key."""
    distribute = tf.data.experimental.service.distribute("distributed_epoch", dispatcher)
    return [int(row) for row in tf.data.Dataset.range(rows).apply(distribute)]


def register_graph(address):
    graph = tf.data.Dataset.range(3)._as_serialized_graph().numpy()
    return _call(address, "DispatcherService/GetOrRegisterDataset", _field(_field(graph)))


def list_tasks(address):
    """The first step of reading from a worker without its dispatcher."""
    return _call(address, "WorkerService/GetWorkerTasks", b"")


def get_element(address):
    return _call(address, "WorkerService/GetElement", b"")


def variables():
    return dict(os.environ)


def _field(payload):
    """A protocol buffer whose field 1 is `payload`, which is 128 bytes to 16 KiB long."""
    return bytes([0x0A, len(payload) & 0x7F | 0x80, len(payload) >> 7]) + payload


def _call(address, method, request):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address.removeprefix("grpc://"), options) as channel:
        try:
            channel.unary_unary(f"/tensorflow.data.{method}")(request, timeout=10)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
    return "OK"


if __name__ == "__main__":
    logging.getLogger("dsrun").addHandler(_KeepWarnings(logging.WARNING))
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"value": globals()[name](*arguments)}
        except dsrun.DsrunError as error:
            answer = {"error": [type(error).__name__, str(error)]}
        print(json.dumps(answer), flush=True)
