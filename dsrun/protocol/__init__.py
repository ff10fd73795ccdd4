"""What crosses processes: the config file, messages and addresses."""
