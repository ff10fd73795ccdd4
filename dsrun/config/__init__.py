"""The config, its file and lock, waiting for it, and what a cluster's environment says."""
