"""Draws the status for a terminal."""
