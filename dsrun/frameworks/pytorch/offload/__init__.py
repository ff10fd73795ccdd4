"""Makes torch's own DataLoader load on the service."""
