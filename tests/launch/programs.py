"""Small programs for the launcher to run: `python programs.py NAME ARGS...`."""

import json
import os
import signal
import sys
import time
from pathlib import Path


def program(name, *args):
    return [sys.executable, __file__, name, *map(str, args)]


def trainer(rank, size, rows, epochs, result):
    import tensorflow as tf

    import dsrun

    config = dsrun.TfDataServiceConfig.read(wait_for_file_creation=True, timeout=60)
    dataset = tf.data.Dataset.from_tensor_slices(list(range(int(rows)))).batch(10)
    dataset = dsrun.send_to_data_service(dataset, config, int(rank), int(size), reuse_dataset=True)
    seen = [[int(x) for batch in dataset for x in batch.numpy()] for _ in range(int(epochs))]
    Path(result).write_text(json.dumps(seen))


def stubborn_family(folder):
    """A process with a daemon: double-forked, in its own session, deaf to SIGTERM."""
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            Path(folder, f"daemon-{os.getpid()}").touch()
            time.sleep(300)
        os._exit(0)
    time.sleep(300)


def note_signals(folder):
    """Like a trainer that saves a checkpoint: notes each signal, and if the service is still up."""
    numbers = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    Path(folder, f"waiting-{os.getpid()}").touch()
    got = [signal.sigwait(numbers)]
    while again := signal.sigtimedwait(numbers, 0.5):
        got.append(again.si_signo)
    served = os.path.exists(os.environ.get("DSRUN_CONFIG", ""))
    Path(folder, f"signals-{os.getpid()}").write_text(json.dumps([got, served]))


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.02)
    print("the command saw its file")


def shut_down_and_finish(status, work_s):
    import dsrun

    dsrun.TfDataServiceConfig.read().compute_client().shutdown()
    time.sleep(float(work_s))  # Work that follows the shutdown.
    print("model saved")
    sys.exit(int(status))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
