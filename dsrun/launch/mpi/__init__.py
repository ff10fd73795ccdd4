"""Finds an MPI, and holds what its mpiexec starts."""
