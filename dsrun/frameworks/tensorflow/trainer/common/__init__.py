"""What the readers of all kinds of stream use. This code runs in the trainer."""
