"""A worker, which supervises runners, and what all runners have in common."""
