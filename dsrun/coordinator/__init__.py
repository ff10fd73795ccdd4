"""The coordinator, a thread of rank 0's agent: who is in the service, and who does what."""
