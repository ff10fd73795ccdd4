"""Runs in the processes of a command under `dsrun advise`, and measures their loaders."""
