"""HostReport an MPI, and what its mpiexec starts."""
