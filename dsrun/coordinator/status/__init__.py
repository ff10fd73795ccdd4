"""Statistics, the bottleneck, and Prometheus."""
