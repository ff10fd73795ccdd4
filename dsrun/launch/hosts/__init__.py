"""Host lists, the preflight check, and the remote shell."""
