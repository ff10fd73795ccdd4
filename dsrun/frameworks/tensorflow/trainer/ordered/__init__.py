"""Reads an ordered stream, which gives a pipeline's elements in their local order.

The trainer runs the pipeline's cheap part (the *skeleton*) itself, and has workers run each series
of costly steps (a *segment*).
"""
