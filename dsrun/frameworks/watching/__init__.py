"""Measures a training program's loaders from inside its processes, for `dsrun advise`."""
