"""The modules that define a pipeline's operations, where those are not TensorFlow's own."""

from __future__ import annotations

import sys
import types

from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, walk
from dsrun.frameworks.tensorflow.plan.functions import is_from_a_library


def modules_of(root: Node, library: Library) -> dict[str, str]:
    """For each such operation, an installed module whose import loads it, or else ""."""
    ops = {node.op for node in walk(root)}
    ops |= {node.op for function in library.values() for node in function.node_def}
    found = dict.fromkeys(sorted(filter(is_from_a_library, ops - set(library))), "")
    for name, module in list(sys.modules.items()) if found else []:
        for value in list(getattr(module, "__dict__", {}).values()):
            # What tf.load_op_library returns has this mark, and a function for each operation.
            if type(value) is types.ModuleType and "_IS_TENSORFLOW_PLUGIN" in vars(value):
                found |= {op: name for op in found if op in vars(value) and not is_own(name)}
    return found
