raise ImportError("This stands in for an mpi4py that finds no MPI library.")
