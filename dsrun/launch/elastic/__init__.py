"""Runs as many ranks as the coordinator wants, on the hosts that there are at the time."""
