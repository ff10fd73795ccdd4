"""Pickles the user's own modules, functions and classes by value, as they are now.

A module arrives once, in sys.modules. It has the globals that the sent code names, and stand-ins
for the others: a script also holds its model, and much that no pickle can take.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib.util
import marshal
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dsrun.frameworks.python.inheritance import bytecode, rebuilding
from dsrun.frameworks.python.inheritance.left_behind import LeftBehind
from dsrun.frameworks.python.inheritance.own_modules import is_module, is_own
from dsrun.frameworks.python.inheritance.rebuilding import Call
from dsrun.net import class_ids

CACHED: Any = type(functools.cache(len))
_HEAD = "__name__", "__file__", "__package__", "__doc__"
_IMPORT_STATE = {*_HEAD, "__path__", "__builtins__", "__loader__", "__spec__", "__cached__"}
_IMPORT_STATE |= {"__warningregistry__"}
_ATTRIBUTES = "__dict__ __name__ __qualname__ __annotations__ __kwdefaults__ __defaults__"
_MADE_WITH_A_CLASS = "__dict__", "__weakref__", "_abc_impl", "__slotnames__"
_DEEPEST = 20  # A longer chain of globals is continued later, or it would exhaust the stack.


class Global(NamedTuple):
    """A variable of one of the user's modules."""

    module: str
    name: str


class Binding:
    """Sets a global. If it is not `is_named` by any code, it only comes with its whole module."""

    def __init__(self, home: Call, where: Global, value: Any, is_named: bool) -> None:
        self.home, self.where, self.value, self.is_named = home, where, value, is_named


class BindingEnd:
    """Follows a binding's value in the pickle."""


class OwnCode:
    """For one pickle. `left` has the globals that can't travel, each with the reason."""

    def __init__(self, left: Mapping[Global, str]) -> None:
        self.installed: set[str] = set()  # The modules that the pickle names.
        self.imported_later: set[str] = set()  # Installed ones, which functions import.
        self.open: list[Binding] = []  # Those being pickled, each inside the one before.
        self.by_value: set[int] = set()  # Functions whose name leads to another one in a runner.
        self.is_own = functools.cache(is_own)
        self.has_met_own = False
        self._left = left
        self._homes: dict[int, Call] = {}  # By the id of their globals.
        self._cells: dict[int, Call] = {}
        self._bound: set[tuple[int, str]] = set()
        self._put_off: list[Binding] = []

    def take_put_off(self) -> list[Binding]:
        taken, self._put_off = self._put_off, []
        return taken

    def unsent_modules(self) -> list[str]:
        names = filter(self.is_own, list(sys.modules))
        return sorted(name for name in names if id(vars(sys.modules[name])) not in self._homes)

    def travels_by_value(self, kind: type) -> bool:
        return class_ids.is_python_class(kind) and (
            self.is_own(kind.__module__) or class_ids.named_like(kind) is None
        )

    def reduce_binding(self, binding: Binding) -> Any:
        if len(self.open) > _DEEPEST:
            self._put_off.append(Binding(**vars(binding)))
            return tuple, ()
        self.open.append(binding)
        return rebuilding.bind, (binding.home, binding.where.name, binding.value, BindingEnd())

    def reduce_binding_end(self, _: BindingEnd) -> Any:
        self.open.pop()
        return tuple, ()

    def reduce_code(self, code: types.CodeType) -> Any:
        """cloudpickle drops the file's name. Later marshal formats depend on reference counts."""
        return marshal.loads, (marshal.dumps(code, 2),)

    def reduce_module(self, module: types.ModuleType) -> Any:
        name = vars(module).get("__name__", "")
        if sys.modules.get(name) is not module:
            return NotImplemented
        if not self.is_own(name):
            self.installed.add(name)
            return importlib.import_module, (name,)
        variables = vars(module)
        whole = self._whole(variables)
        return rebuilding.first, (self._home(variables),), whole, None, None, rebuilding.first

    def reduce_function(self, function: Any) -> Any:
        variables, code = function.__globals__, function.__code__
        module = _module_of(variables)
        is_installed = module is not None and not self.is_own(module.__name__)
        if (
            (is_installed or module is None)
            and not self.is_own(function.__module__)
            and class_ids.named_like(function) is function
            and id(function) not in self.by_value
        ):
            self.installed.add(function.__module__)
            return NotImplemented
        cells, contents = function.__closure__ or (), {}
        for number, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                contents[number] = cell.cell_contents
        shared = tuple(self._cells.setdefault(id(cell), Call(rebuilding.cell)) for cell in cells)
        names = *_ATTRIBUTES.split(), "__module__", "__doc__"
        attributes = {name: getattr(function, name) for name in names}
        needs = [] if is_installed else list(self._needs(bytecode.uses(code), variables))
        state = attributes, contents, needs + self._under_its_name(function)
        home = module if is_installed else self._home(variables)
        return (
            rebuilding.function,
            (code, home, shared),
            state,
            None,
            None,
            rebuilding.fill_function,
        )

    def reduce_cached(self, function: Any) -> Any:
        """A function under functools.cache, which pickle would look for by its name."""
        if not self.is_own(function.__module__) and class_ids.named_like(function) is function:
            self.installed.add(function.__module__)
            return NotImplemented
        arguments = function.__wrapped__, function.cache_parameters()
        named = self._under_its_name(function)
        return rebuilding.cached, arguments, named, None, None, rebuilding.first

    def reduce_class(self, kind: Any) -> Any:
        if not self.travels_by_value(kind):
            self.installed.add(kind.__module__)
            return self.reduce_replaced(kind)
        self.has_met_own |= self.is_own(kind.__module__)
        members = {
            name: value
            for name, value in vars(kind).items()
            if name not in _MADE_WITH_A_CLASS and type(value) is not types.MemberDescriptorType
        }
        head = {name: members.pop(name) for name in ("__module__", "__slots__") if name in members}
        head["__qualname__"] = kind.__qualname__
        is_abstract = issubclass(type(kind), abc.ABCMeta)
        registered = [ref() for ref in vars(abc)["_get_dump"](kind)[0]] if is_abstract else []
        arguments = type(kind), kind.__name__, kind.__bases__, head, class_ids.origin(kind)
        state = members, registered, self._under_its_name(kind)
        return rebuilding.empty_class, arguments, state, None, None, rebuilding.fill_class

    def reduce_replaced(self, obj: Any) -> Any:
        """An installed class or built-in that a patch has taken the name of, and may still call.

        A runner finds it under that name, since patches are applied last.
        """
        if type(obj) in (staticmethod, functools.partial):  # They only borrow a function's name.
            return NotImplemented
        found = class_ids.named_like(obj)
        owner = None if issubclass(type(obj), type) else getattr(obj, "__self__", None)
        if found is None or found is obj or not (owner is None or is_module(owner)):
            return NotImplemented
        return rebuilding.look_up, (obj.__module__, obj.__qualname__)

    def _needs(self, uses: bytecode.Uses, variables: dict[str, Any]) -> Iterator[Any]:
        yield from self._bindings(variables, uses.globals, is_named=True)
        for name in uses.globals:
            yield from _submodules(variables.get(name), uses.names)
        for statement in uses.imports:
            with contextlib.suppress(ImportError, ValueError):  # A relative one, outside a package.
                name = importlib.util.resolve_name(statement.module, variables.get("__package__"))
                yield from self._import(name, statement.names)
        if uses.looks_up_by_text:
            self._put_off += self._whole(variables)

    def _import(self, name: str, taken: tuple[str, ...]) -> Iterator[Any]:
        self.imported_later.add(name)
        if self.is_own(name):
            top = name if taken else name.partition(".")[0]
            yield from (sys.modules[name], sys.modules[top])
        elif is_module(module := sys.modules.get(name)):
            value: Any
            for value in map(vars(module).get, taken):  # A lazy package has it from another module.
                if is_module(value):
                    self.imported_later.add(value.__name__)
                elif issubclass(type(value), (type, types.FunctionType)):
                    self.imported_later.add(str(value.__module__))

    def _under_its_name(self, obj: Any) -> list[Binding]:
        """So that batches and requests can name it."""
        if not (self.is_own(obj.__module__) and class_ids.named_like(obj) is obj):
            return []
        name = obj.__qualname__.partition(".")[0]
        return self._bindings(vars(sys.modules[obj.__module__]), [name], is_named=True)

    def _whole(self, variables: dict[str, Any]) -> list[Binding]:
        return self._bindings(variables, list(variables), is_named=False)

    def _bindings(
        self, variables: dict[str, Any], names: Iterable[str], is_named: bool
    ) -> list[Binding]:
        found = []
        for name in names:
            key, where = (id(variables), name), Global(str(variables.get("__name__")), name)
            if name in variables and name not in _IMPORT_STATE and key not in self._bound:
                self._bound.add(key)
                why = self._left.get(where)
                value = LeftBehind(*where, why) if why else variables[name]
                found.append(Binding(self._home(variables), where, value, is_named))
        return found

    def _home(self, variables: dict[str, Any]) -> Call:
        """A module that has only its head, or a dict for code that exec() has made."""
        if id(variables) not in self._homes:
            head = {name: variables[name] for name in _HEAD if name in variables}
            if _module_of(variables) is None:
                self._homes[id(variables)] = Call(dict, head)
                return self._homes[id(variables)]
            self.has_met_own = True
            if "__path__" in variables:
                head["__path__"] = list(variables["__path__"])
            # `is None` and `is True` would not notice a stand-in.
            head |= {k: v for k, v in variables.items() if v is None or type(v) is bool}
            names = [name for name in variables if name[:2] != "__" and name not in head]
            parent = variables["__name__"].rpartition(".")[0]
            package = self._home(vars(sys.modules[parent])) if self.is_own(parent) else None
            arguments = variables["__name__"], head, names, package
            self._homes[id(variables)] = Call(rebuilding.module, *arguments)
        return self._homes[id(variables)]


def _module_of(variables: dict[str, Any]) -> Any:
    module = sys.modules.get(variables.get("__name__", ""))
    return module if is_module(module) and vars(module) is variables else None


def _submodules(package: Any, names: frozenset[str]) -> Iterator[Any]:
    """`import xml.dom.minidom` binds only `xml`, whose import alone would lack the rest."""
    if is_module(package) and "__path__" in vars(package):
        for name in sorted(names.intersection(vars(package))):
            inner = vars(package)[name]
            if inner is sys.modules.get(f"{package.__name__}.{name}") and inner is not None:
                yield inner
                yield from _submodules(inner, names)
