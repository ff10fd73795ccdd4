"""One rank of a service: it supervises the rank's servers, and guards their ports."""
