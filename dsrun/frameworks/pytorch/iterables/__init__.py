"""IterableDatasets on the service: one runner for each of the streams that torch would read."""
