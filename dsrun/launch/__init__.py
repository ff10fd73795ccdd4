"""Starts ranks, through MPI where there is one, and looks after the running job."""
