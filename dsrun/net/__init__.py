"""What crosses processes: authentication, calls, channels, the codec and typed messages."""
