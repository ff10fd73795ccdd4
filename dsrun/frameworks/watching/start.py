"""Importing this makes the process measure each framework's loaders, once it imports that.

`dsrun advise` has it imported at the start of each Python process of the user's command. A
framework's import brings in its plug-in's `private` module, and the end of that import brings in
the plug-in's `watch` module, which patches the framework.
"""

from __future__ import annotations

import functools
import importlib

from dsrun.frameworks.imports import when_imported

for _framework, _plugin in ("torch", "pytorch"), ("tensorflow", "tensorflow"):
    _private = f"dsrun.frameworks.{_plugin}.private"
    _watch = f"dsrun.frameworks.{_plugin}.trainer.watch"
    # The framework's import may be a part of the plug-in's own, which has to end first.
    when_imported(_private, functools.partial(importlib.import_module, _watch))
    when_imported(_framework, functools.partial(importlib.import_module, _private))
