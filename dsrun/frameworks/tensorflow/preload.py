"""Imports the modules of TensorFlow's runners, in the fork server that those are forked from.

A *runner* is a process that runs a pipeline on a CPU host. The *fork server* imports this module
once, so that no runner has to wait for the imports.

Nothing here may run an operation or make a tf.Graph. Either one seeds the generator that all
unseeded operations take their seeds from, and every runner would then draw the same numbers.
"""

from dsrun.frameworks.tensorflow import stock_servers
from dsrun.frameworks.tensorflow.runner import file_check
from dsrun.frameworks.tensorflow.runner.ordered import segments
from dsrun.frameworks.tensorflow.runner.unordered import tasks
from dsrun.worker import memory

memory.share_arenas()

__all__ = ["file_check", "segments", "stock_servers", "tasks"]
