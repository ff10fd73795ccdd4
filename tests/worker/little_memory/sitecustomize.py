"""Makes the host look as if its memory were used up, and as if it had no TensorFlow."""

import sys

import psutil

sys.modules["tensorflow"] = None
psutil.virtual_memory = lambda real=psutil.virtual_memory: real()._replace(available=0)
