"""Each parser, with its promise: damaged input gives a value or dsrun's own error, and no other."""

import contextlib
import importlib
import json
import pkgutil
import socket
import tempfile
from pathlib import Path

import msgspec

import dsrun
from dsrun.client.streams import state as stream_state
from dsrun.config import configfile, roles, workdir
from dsrun.net import authentication, ids, messages
from dsrun.net.channel import Channel
from dsrun.net.messages import Message, ProtocolError
from tests.parsers.damage import damaged, damaged_bytes, example

TESTS = Path(__file__).parents[1]
NO_SERVICE = dsrun.TfDataServiceConfig(1, 1, "compute", {}, b"key")


def stored(path):
    return json.loads((TESTS / path).read_text())


def _kinds():
    for found in pkgutil.iter_modules(messages.__path__, f"{messages.__name__}."):
        module = importlib.import_module(found.name)
        for kind in vars(module).values():
            if (
                isinstance(kind, type)
                and issubclass(kind, Message)
                and kind.__module__ == found.name
            ):
                yield kind


KINDS = list(_kinds())
MESSAGES = [example(msgspec.inspect.type_info(kind)) for kind in KINDS]
CONFIGS = [stored(f"config/samples/config-v{version}.json") for version in (1, 2)]
_STREAMS = stored("released/samples/release-2/tensorflow-2.21/streams.json")
STREAMS = [each["states"][0] for each in _STREAMS.values()]
_FOLDER = tempfile.TemporaryDirectory()


def _file(name, document, choices):
    (path := Path(_FOLDER.name, name)).write_bytes(damaged_bytes(document, choices))
    return path


def message(choices):
    with contextlib.suppress(ProtocolError):
        document = messages.parse(damaged_bytes(choices.of(MESSAGES), choices))
        data = messages.encode(found := messages.one_of(document, *KINDS))
        assert messages.encode(messages.one_of(messages.parse(data), type(found))) == data
        return True


def channel_frame(choices):
    envelope = [choices.of(MESSAGES), [0, 5], [[1, 2, "a", 0, 5]], {"1": [1, 2, "a", 0, 5]}]
    frame = bytearray(authentication.Signer(b"key", False).pack(damaged(envelope, choices)))
    if is_forged := choices.below(8) == 1:
        frame[choices.below(len(frame))] ^= 1 + choices.below(255)
    near, far = socket.socketpair()
    with near:
        near.sendall(frame)
    with far, contextlib.suppress(ConnectionError):
        (channel := Channel(far, authentication.Signer(b"key", True), is_local=True)).receive(
            *KINDS
        )
        assert not is_forged
        assert all(type(size) is int and size >= 0 for size in channel.sizes)
        return True


def config_file(choices):
    with contextlib.suppress(dsrun.ConfigError):
        config = dsrun.TfDataServiceConfig.read(_file("c.json", choices.of(CONFIGS), choices))
        assert dsrun.TfDataServiceConfig.from_dict(config.to_dict()) == config
        return True


def failure_note(choices):
    _file(".c.json.failed", stored("config/samples/failed-start-v1.json"), choices)
    return configfile.read_failed_start(Path(_FOLDER.name, "c.json"))


def work_directory(choices):
    _file("service.json", stored("faults/samples/work-dir-1/service.json"), choices)
    for aside in Path(_FOLDER.name).glob("*.damaged-*"):
        aside.unlink()
    with contextlib.suppress(dsrun.ConfigError), workdir.claim(_FOLDER.name) as record:
        assert record.key
        return True


def platform_variables(choices):
    cluster = {"dispatcher": ["a:1"], "data_worker": ["b:2", "c:3"]}
    name, document = choices.of(
        [
            ("TF_CONFIG", {"cluster": cluster, "task": {"type": "data_worker", "index": 1}}),
            ("MACHINES_CONFIG", {"dataset_worker": {}, "num_dataset_workers": 2}),
        ]
    )
    pods = {"SPEC_TYPE": "datasetworker", "JOB_NAME": "j", "MY_POD_NAME": "j-1"}
    text = damaged_bytes(document, choices).decode(errors="surrogateescape")
    with contextlib.suppress(dsrun.ConfigError):
        layout = roles.from_environment({name: text, **({} if name == "TF_CONFIG" else pods)})
        assert not (layout and layout.own) or 0 <= layout.own[1] < 65536
        return layout and layout.config()


def stream_states(choices):
    sample = choices.of(STREAMS)
    saved, own = (
        damaged(sample, choices),
        messages.convert(sample["identity"], stream_state.Identity),
    )
    if isinstance(saved, dict) and saved.pop("checksum", None):  # Or little else would be reached.
        saved["checksum"] = stream_state._checksum(saved)
    with contextlib.suppress(dsrun.ConfigError):
        state = stream_state.load(saved, own, lockstep=bool(choices.below(2)))
        assert min(state.epoch, state.taken, state.before) >= 0
        ids.united(state.layout.width or 1, [state.receipt])
        return True


def loader_state(choices):
    loader = dsrun.DataLoader(range(20), 4, True, seed=7, compute_config=NO_SERVICE)
    saved = damaged(stored("released/samples/numpy-loader-v1.json")["state"], choices)
    with contextlib.suppress(dsrun.ConfigError):
        loader.load_state_dict(saved)
        assert loader.state_dict() == {name: saved[name] for name in loader.state_dict()}
        return True


def shard_states(choices):
    shards = dsrun.from_shards(range(3), range, NO_SERVICE, shuffle=True, seed=7)
    saved = damaged(stored("released/samples/from-shards-shuffled-v1.json"), choices)
    with contextlib.suppress(dsrun.ConfigError):
        shards.load_state_dict(saved)
        shards.load_state_dict(shards.state_dict())
        return True


# Each returns something true for input that it has accepted.
TARGETS = [
    *(message, channel_frame, config_file, failure_note, work_directory, platform_variables),
    *(stream_states, loader_state, shard_states),
]
