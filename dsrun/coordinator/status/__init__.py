"""What a service reports of itself: its figures, what limits its trainers, and its metrics."""
