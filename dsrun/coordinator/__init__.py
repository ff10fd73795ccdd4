"""The coordinator, a thread of one rank's agent: who is in the service, and who does what."""
