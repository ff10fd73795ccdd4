"""The coordinator and the agents: what a rank of the service runs."""
