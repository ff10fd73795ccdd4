"""What every loader of Python code shares, whatever its framework."""
