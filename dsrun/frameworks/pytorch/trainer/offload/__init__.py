"""Makes torch's own DataLoader load on the service. All of it runs in the trainer."""
