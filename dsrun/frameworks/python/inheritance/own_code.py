"""Pickles the user's own modules, functions and classes by value, as they are now.

Own code is what is not installed, so that other hosts may lack it. This runs where the pickle is
made: in the trainer (the user's training process) or in a fork of it. The functions of `rebuilding`
load the result in a runner, the service's process that runs the user's dataset.

A module arrives once, in sys.modules, with only the globals that the sent functions' bytecode
names. That is because a script also holds its model, and much that no pickle can take. Each other
global gets a *stand-in*, a `LeftBehind` that raises when it is used.

A *binding* is one global with its value, and a *namespace* is the module or dict that it is set in.
A `Call` is unpickled as the result of a function call. Several reducers return a tuple of six: a
function that makes an empty object, its arguments, a state, None twice, and a function that fills
the object with that state. So an object can be part of a cycle. Where that last function is
`rebuilding.first`, which does nothing, the state is there only to have its bindings unpickled.
"""

from __future__ import annotations

import abc
import contextlib
import dis
import functools
import importlib.util
import marshal
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dsrun.frameworks.python.inheritance import rebuilding
from dsrun.frameworks.python.inheritance.own_modules import is_module, is_own
from dsrun.frameworks.python.inheritance.rebuilding import Call, LeftBehind
from dsrun.net import class_ids

CACHED: Any = type(functools.cache(len))
# A module is made with these variables, before any of its other globals is set.
_HEAD = "__name__", "__file__", "__package__", "__doc__"
_IMPORT_STATE = {*_HEAD, "__path__", "__builtins__", "__loader__", "__spec__", "__cached__"}
_IMPORT_STATE |= {"__warningregistry__"}  # None of these is sent as a global.
_ATTRIBUTES = "__dict__ __name__ __qualname__ __annotations__ __kwdefaults__ __defaults__"
# Python makes these members of a class by itself, so they are not sent.
_MADE_WITH_A_CLASS = "__dict__", "__weakref__", "_abc_impl", "__slotnames__"
# A global's value may need further globals. Beyond this depth they are put off until later in the
# pickle, or the pickler would exhaust the stack.
_MOST_NESTED_BINDINGS = 20

_DYNAMIC_LOOKUPS = {"globals", "eval", "exec"}
_GLOBAL_OPCODES = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}


class Global(NamedTuple):
    """A variable of one of the user's modules."""

    module: str
    name: str


class Binding:
    """A global and its value. Unpickling it sets that global in its namespace.

    `is_named` is False if no code names the global, and it only comes with its whole module.
    """

    def __init__(self, namespace: Call, where: Global, value: Any, is_named: bool) -> None:
        self.namespace, self.where, self.value, self.is_named = namespace, where, value, is_named


class BindingEnd:
    """Follows a binding's value in the pickle, and so tells when that value has been pickled."""


class OwnCode:
    """The reducers for modules, functions and classes in one pickle, and a record of what they met.

    Each `reduce_` method returns what `__reduce__` would, or NotImplemented to have the object
    pickled by name. `left` has the globals that can't be pickled, each with the reason.
    """

    def __init__(self, left: Mapping[Global, str]) -> None:
        # The installed modules that the pickle refers to by name.
        self.installed: set[str] = set()
        # The modules that the sent functions import when they are called.
        self.imported_later: set[str] = set()
        # The bindings that are being pickled, each inside the one before. They show which global is
        # to blame for a failure.
        self.open_bindings: list[Binding] = []
        # The ids of installed functions that must go by value, since a runner has another function
        # under their name.
        self.by_value: set[int] = set()
        self.is_own = functools.cache(is_own)
        self.has_met_own = False  # Whether the pickle holds any of the user's modules or classes.
        self._left = left
        self._namespaces: dict[int, Call] = {}  # By the id of their globals.
        self._cells: dict[int, Call] = {}  # By their ids, so that closures go on sharing them.
        self._bound: set[tuple[int, str]] = set()  # The globals that have a binding already.
        self._deferred: list[Binding] = []

    def take_deferred(self) -> list[Binding]:
        """Returns the bindings that were put off until later in the pickle, and forgets them."""
        taken, self._deferred = self._deferred, []
        return taken

    def unsent_modules(self) -> list[str]:
        """The names of the user's loaded modules of which the pickle has nothing."""
        names = filter(self.is_own, list(sys.modules))
        return sorted(name for name in names if id(vars(sys.modules[name])) not in self._namespaces)

    def travels_by_value(self, kind: type) -> bool:
        """Whether a class is pickled by value: it is the user's, or its name leads nowhere."""
        return class_ids.is_python_class(kind) and (
            self.is_own(kind.__module__) or class_ids.named_like(kind) is None
        )

    def reduce_binding(self, binding: Binding) -> Any:
        """Reduces a global to the call that sets it, or defers it if it is nested too deeply."""
        if len(self.open_bindings) > _MOST_NESTED_BINDINGS:
            # Pickle remembers this object as the empty tuple that it becomes, so a copy is
            # deferred.
            self._deferred.append(Binding(**vars(binding)))
            return tuple, ()
        self.open_bindings.append(binding)
        return rebuilding.bind, (binding.namespace, binding.where.name, binding.value, BindingEnd())

    def reduce_binding_end(self, _: BindingEnd) -> Any:
        self.open_bindings.pop()
        return tuple, ()

    def reduce_code(self, code: types.CodeType) -> Any:
        """Reduces a code object with marshal, since cloudpickle would drop its file's name.

        Version 2 is used because the bytes of later ones depend on reference counts.
        """
        return marshal.loads, (marshal.dumps(code, 2),)

    def reduce_module(self, module: types.ModuleType) -> Any:
        """Reduces an installed module to its import, and one of the user's to all its globals."""
        name = vars(module).get("__name__", "")
        if sys.modules.get(name) is not module:
            return NotImplemented
        if not self.is_own(name):
            self.installed.add(name)
            return importlib.import_module, (name,)
        variables = vars(module)
        whole = self._all_bindings(variables)
        return rebuilding.first, (self._namespace(variables),), whole, None, None, rebuilding.first

    def reduce_function(self, function: Any) -> Any:
        """Reduces a function to its code, closure and globals, unless an import will find it.

        A function of an installed module that has no name there, such as a closure, goes by value
        too, but uses the globals of the runner's own copy of that module.
        """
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
        cell_ids = map(id, function.__closure__ or ())
        cells = tuple(self._cells.setdefault(key, Call(rebuilding.cell)) for key in cell_ids)
        names = *_ATTRIBUTES.split(), "__module__", "__doc__"
        attributes = {name: getattr(function, name) for name in names}
        needed = [] if is_installed else list(self._dependencies(uses_of(code), variables))
        state = attributes, closure_of(function), needed + self._binding_of_name(function)
        arguments = code, module if is_installed else self._namespace(variables), cells
        return rebuilding.function, arguments, state, None, None, rebuilding.fill_function

    def reduce_cached(self, function: Any) -> Any:
        """Reduces a function under functools.cache, which pickle would look for by its name."""
        if not self.is_own(function.__module__) and class_ids.named_like(function) is function:
            self.installed.add(function.__module__)
            return NotImplemented
        arguments = function.__wrapped__, function.cache_parameters()
        named = self._binding_of_name(function)
        return rebuilding.cached, arguments, named, None, None, rebuilding.first

    def reduce_class(self, kind: Any) -> Any:
        """Reduces a class to its bases and members, unless an import will find it."""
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
        # These are the virtual subclasses, which were added with register().
        registered = [ref() for ref in vars(abc)["_get_dump"](kind)[0]] if is_abstract else []
        arguments = type(kind), kind.__name__, kind.__bases__, head, class_ids.origin(kind)
        state = members, registered, self._binding_of_name(kind)
        return rebuilding.empty_class, arguments, state, None, None, rebuilding.fill_class

    def reduce_replaced(self, obj: Any) -> Any:
        """Reduces an installed class or built-in whose name a monkey patch has taken over.

        After `original = os.listdir; os.listdir = patch`, the patch may still call `original`.
        Pickle refuses that object, since its name leads to another. A runner does find it under
        that name, because patches are applied after everything has been loaded. Any other object
        gets NotImplemented.
        """
        if type(obj) in (staticmethod, functools.partial):  # They only borrow a function's name.
            return NotImplemented
        # `found` is what the object's own module and name lead to. A method that is bound to an
        # object is left to pickle.
        found = class_ids.named_like(obj)
        owner = None if issubclass(type(obj), type) else getattr(obj, "__self__", None)
        if found is None or found is obj or not (owner is None or is_module(owner)):
            return NotImplemented
        return rebuilding.look_up, (obj.__module__, obj.__qualname__)

    def _dependencies(self, uses: Uses, variables: dict[str, Any]) -> Iterator[Any]:
        """Yields what a function needs to run: its globals' bindings, and the modules it uses.

        If it may look globals up by text, all the others of its module follow later.
        """
        yield from self._bindings(variables, uses.globals, is_named=True)
        for name in uses.globals:
            yield from _submodules(variables.get(name), uses.names)
        for statement in uses.imports:
            with contextlib.suppress(ImportError, ValueError):  # A relative one, outside a package.
                name = importlib.util.resolve_name(statement.module, variables.get("__package__"))
                yield from self._imported_modules(name, statement.names)
        if uses.looks_up_by_text:
            self._deferred += self._all_bindings(variables)

    def _imported_modules(self, name: str, taken: tuple[str, ...]) -> Iterator[Any]:
        """Notes a function's import of `name`, and yields the modules that must be sent for it.

        `taken` has the names after `from name import`, and is empty for a plain import.
        """
        self.imported_later.add(name)
        if self.is_own(name):
            # A plain `import a.b` binds `a`, so that package is needed too.
            top = name if taken else name.partition(".")[0]
            yield from (sys.modules[name], sys.modules[top])
        elif is_module(module := sys.modules.get(name)):
            value: Any
            # A lazy package, such as transformers, gets these names from modules that it imports
            # only on demand.
            for value in map(vars(module).get, taken):
                if is_module(value):
                    self.imported_later.add(value.__name__)
                elif issubclass(type(value), (type, types.FunctionType)):
                    self.imported_later.add(str(value.__module__))

    def _binding_of_name(self, obj: Any) -> list[Binding]:
        """Binds a function or class to its name in its module, so that batches can refer to it.

        The list is empty unless it is the user's, its name leads to it, and that is not bound yet.
        """
        if not (self.is_own(obj.__module__) and class_ids.named_like(obj) is obj):
            return []
        name = obj.__qualname__.partition(".")[0]
        return self._bindings(vars(sys.modules[obj.__module__]), [name], is_named=True)

    def _all_bindings(self, variables: dict[str, Any]) -> list[Binding]:
        return self._bindings(variables, list(variables), is_named=False)

    def _bindings(
        self, variables: dict[str, Any], names: Iterable[str], is_named: bool
    ) -> list[Binding]:
        """Makes a binding for each of these globals that has none yet in this pickle."""
        found = []
        for name in names:
            key, where = (id(variables), name), Global(str(variables.get("__name__")), name)
            if name in variables and name not in _IMPORT_STATE and key not in self._bound:
                self._bound.add(key)
                why = self._left.get(where)
                value = LeftBehind(*where, why) if why else variables[name]
                found.append(Binding(self._namespace(variables), where, value, is_named))
        return found

    def _namespace(self, variables: dict[str, Any]) -> Call:
        """The call that makes the holder of these globals in a runner, still without most values.

        That is a module, or a dict for code that exec() has made.
        """
        if id(variables) not in self._namespaces:
            head = {name: variables[name] for name in _HEAD if name in variables}
            if _module_of(variables) is None:
                self._namespaces[id(variables)] = Call(dict, head)
                return self._namespaces[id(variables)]
            self.has_met_own = True
            if "__path__" in variables:
                head["__path__"] = list(variables["__path__"])
            # None, True and False are always sent. A test such as `x is None` does not use its
            # operand, so a stand-in could not raise there, and the test would silently go wrong.
            head |= {k: v for k, v in variables.items() if v is None or type(v) is bool}
            names = [name for name in variables if name[:2] != "__" and name not in head]
            parent = variables["__name__"].rpartition(".")[0]
            package = self._namespace(vars(sys.modules[parent])) if self.is_own(parent) else None
            arguments = variables["__name__"], head, names, package
            self._namespaces[id(variables)] = Call(rebuilding.module, *arguments)
        return self._namespaces[id(variables)]


def _module_of(variables: dict[str, Any]) -> Any:
    """The loaded module whose globals these are, or None."""
    module = sys.modules.get(variables.get("__name__", ""))
    return module if is_module(module) and vars(module) is variables else None


def _submodules(package: Any, names: frozenset[str]) -> Iterator[Any]:
    """Yields the loaded submodules of a package that code with these `names` may reach.

    `import xml.dom.minidom` binds only `xml`, whose import alone would lack the rest.
    """
    if is_module(package) and "__path__" in vars(package):
        for name in sorted(names.intersection(vars(package))):
            inner = vars(package)[name]
            if inner is sys.modules.get(f"{package.__name__}.{name}") and inner is not None:
                yield inner
                yield from _submodules(inner, names)


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables in a function's closure that have a value, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


class Import(NamedTuple):
    """An import statement. `module` begins with a dot for each level of a relative import."""

    module: str
    names: tuple[str, ...]


class Uses(NamedTuple):
    """What the bytecode of a function, and of the functions inside it, refers to."""

    globals: tuple[str, ...]  # In the order of their first use.
    names: frozenset[str]  # Of globals, attributes and modules alike.
    imports: tuple[Import, ...]
    takes_own_id: bool  # The function itself calls id(self).

    @property
    def looks_up_by_text(self) -> bool:
        """Whether it may reach globals that it does not name, as with eval or sys.modules."""
        return not _DYNAMIC_LOOKUPS.isdisjoint(self.globals) or {"sys", "modules"} <= self.names


@functools.lru_cache(maxsize=1 << 14)
def uses_of(code: types.CodeType) -> Uses:
    """Reads from bytecode which globals, names and imports it uses."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = [uses_of(value) for value in code.co_consts if type(value) is types.CodeType]
    named = [step.argval for step in steps if step.opname in _GLOBAL_OPCODES]
    # The two instructions before an IMPORT_NAME load its level and the names to take from it.
    imports = [
        Import("." * level.argval + step.argval, names.argval or ())
        for level, names, step in zip(steps, steps[1:], steps[2:])
        if step.opname == "IMPORT_NAME"
    ]
    values = [step.argval for step in steps if step.opname != "PUSH_NULL"]
    return Uses(
        tuple(dict.fromkeys([*named, *(name for one in inner for name in one.globals)])),
        frozenset(code.co_names).union(*(one.names for one in inner)),
        (*imports, *(each for one in inner for each in one.imports)),
        "id" in named and ("id", "self") in zip(values, values[1:]),
    )
