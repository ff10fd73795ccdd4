"""Starts dsrun's part in each Python process of a command under `--offload` or `dsrun advise`.

To *offload* is to have a service do the work of the program's torch loaders, and of the augmenters
of the library batchgenerators. `dsrun advise` only measures loaders. DSRUN_STARTUP says which of
the two is wanted.

This is run as sitecustomize, through PYTHONPATH, and then runs the user's own. Where a command has
replaced that variable, the dsrun.pth of an installed dsrun imports it. Every process of the command
starts with this, so it imports next to nothing.
"""

import os
import sys

TYPE_CHECKING = False  # This saves importing typing.
if TYPE_CHECKING:
    from typing import Any

_LOADERS = "torch.utils.data.dataloader"
_AUGMENTERS = "multi_threaded_augmenter", "nondet_multi_threaded_augmenter"
_SWITCH, _WATCHING = (
    "dsrun.frameworks.pytorch.trainer.offload.switch",
    "dsrun.frameworks.watching.start",
)


class _DsrunFinder:
    """An import hook that turns offloading on: at the first use of torch's loader, or when one of
    batchgenerators' two is imported.
    """

    is_on = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Have the other finders find a loader's module, and hook into it. Any other module gives
        None.
        """
        package, _, last = name.rpartition(".")
        is_augmenter = package == "batchgenerators.dataloading" and last in _AUGMENTERS
        if self.is_on or not (name == _LOADERS or is_augmenter):
            return None
        # Turning offloading on adds another finder, which patches the augmenter's module. So all
        # finders are asked in that case, and for torch only those after this one.
        if is_augmenter:
            self._turn_on()
        others: Any = sys.meta_path[0 if is_augmenter else sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs))
        if is_augmenter:
            return spec
        execute = spec.loader.exec_module

        def execute_and_watch(module: "Any") -> None:
            execute(module)
            self._await_first_use(module)

        spec.loader.exec_module = execute_and_watch
        return spec

    def _await_first_use(self, module: "Any") -> None:
        """Patch torch's module so that the first use of a loader turns offloading on.

        It can't be turned on at once: torch may be being imported by dsrun itself, whose modules
        are then incomplete. A first use is reading any attribute of a DataLoader, or creating the
        iterator with workers, which some libraries do directly.
        """
        iterator = module._MultiProcessingDataLoaderIter

        def get(loader: object, name: str) -> "Any":
            del module.DataLoader.__getattribute__
            self._turn_on()
            return getattr(loader, name)

        def new(kind: "Any", *arguments: "Any", **options: "Any") -> "Any":
            self._turn_on()
            # Turning offloading on replaces this `__new__`, unless dsrun could not be imported.
            is_replaced = iterator.__new__ is not new
            return (
                kind.__new__(kind, *arguments, **options) if is_replaced else object.__new__(kind)
            )

        module.DataLoader.__getattribute__, iterator.__new__ = get, staticmethod(new)

    def _turn_on(self) -> None:
        was_on, self.is_on = self.is_on, True
        if not was_on and _imports(_SWITCH, "--offload"):
            sys.modules[_SWITCH].offload_by_default()


def _imports(module: str, purpose: str) -> bool:
    """Import one of dsrun's modules, and return whether that worked. If not, warn."""
    try:
        __import__(module)
    except ImportError as error:
        print(
            f"dsrun: warning: {purpose} has no effect, because {sys.executable} can't import "
            f"dsrun ({error}). Install it there.",
            file=sys.stderr,
        )
        return False
    return True


def _run_the_hidden_one() -> None:
    """Import the user's own sitecustomize, if there is one, which then takes this module's
    place.
    """
    folder, own = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [path for path in sys.path if path != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if os.environ.get("DSRUN_STARTUP") == "advise":
    _imports(_WATCHING, "advise")
# This file may run twice, through dsrun.pth and as sitecustomize. Each run has its own class, so an
# earlier finder is recognised by its name.
elif os.environ.get("DSRUN_STARTUP") and "_DsrunFinder" not in str(sys.meta_path):
    sys.meta_path.insert(0, _DsrunFinder())
if __name__ == "sitecustomize":
    _run_the_hidden_one()
