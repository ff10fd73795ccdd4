"""The analyses and rewrites that both planners use. They run in the trainer."""
