"""Reaches other hosts: the preflight check, the remote shell, and the choice of network."""
