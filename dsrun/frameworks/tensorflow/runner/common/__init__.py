"""What the runners of both ordered and unordered streams use.

The trainer uses parts of it too: it makes the same checksums, watches the same Python state, holds
constants for its own graphs, and profiles a local pipeline.
"""
