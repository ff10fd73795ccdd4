"""Dataset graphs as values, and the stages that dsrun adds to them. Used in every process."""
