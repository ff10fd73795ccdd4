"""Turns offloading on in any Python process that imports torch, and runs the user's sitecustomize.

Every Python process under --offload starts with this, so it imports next to nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOME = "torch.utils.data.dataloader"
_SWITCH = "dsrun.frameworks.pytorch.offload.switch"


class _LoaderFinder:
    """Only adds a last step to the import of torch's DataLoader."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _HOME:
            return None
        later: Any = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs))
        execute = spec.loader.exec_module

        def execute_and_watch(module: "Any") -> None:
            execute(module)
            _watch(module.DataLoader)

        spec.loader.exec_module = execute_and_watch
        return spec


def _watch(kind: "Any") -> None:
    """The program may be importing dsrun at this moment, so the rest waits for a loader's use."""

    def at_first_use(loader: object, name: str) -> "Any":
        del kind.__getattribute__
        _turn_on()
        return getattr(loader, name)

    kind.__getattribute__ = at_first_use


def _turn_on() -> None:
    try:
        __import__(_SWITCH)
    except ImportError as error:
        print(
            f"dsrun: warning: --offload has no effect, because {sys.executable} can't import "
            f"dsrun ({error}). Install it there.",
            file=sys.stderr,
        )
    else:
        sys.modules[_SWITCH].offload_by_default()


def _run_the_hidden_one() -> None:
    """It takes this module's place."""
    folder, own = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [path for path in sys.path if path != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _LoaderFinder())
    _run_the_hidden_one()
