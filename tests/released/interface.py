"""Describes the public interface of the installed dsrun, for comparison with a release's."""

import importlib
import inspect

from dsrun.cli.main import dsrun as command
from dsrun.cli.rank import compute_worker

MODULES = ["dsrun", "dsrun.torch", "dsrun.dds", "dsrun.compute_service", "dsrun.compute_worker"]


def parameters(function):
    """Each is its name, its kind and the text of its default."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def methods(name, kind):
    return {
        f"{name}.{member}": parameters(function)
        for member, function in inspect.getmembers(kind, inspect.isfunction)
        if function.__module__.startswith("dsrun")
        and (not member.startswith("_") or member in ("__iter__", "__len__"))
    }


def signatures(config):
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            full_name, value = f"{module.__name__}.{name}", getattr(module, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            found[full_name] = [] if is_error else parameters(value)
            if isinstance(value, type):
                found |= methods(full_name, value)
    shards = importlib.import_module("dsrun").from_shards([0], abs, config)
    found |= methods("from_shards()", type(shards))
    return found | methods("compute_client()", type(config.compute_client()))


def flags():
    """Each command's flags, with the defaults that --help shows."""
    commands = {"dsrun": command, "compute_worker": compute_worker, **command.commands}
    return {
        f"{name} {flag}": str(option.default) if option.show_default else None
        for name, each in commands.items()
        for option in each.params
        for flag in option.opts
        if flag.startswith("-") and not option.hidden
    }


def fields(document, path=""):
    """The paths to the values of a JSON document, such as ".workers.pid"."""
    if isinstance(document, list):
        return set().union(*(fields(item, path) for item in document)) or {path}
    if isinstance(document, dict):
        return set().union(*(fields(value, f"{path}.{key}") for key, value in document.items()))
    return {path}
