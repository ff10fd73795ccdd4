"""A trainer's side of the service, whatever its framework."""
