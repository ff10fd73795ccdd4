"""A folder for the PYTHONPATH of a command under --offload. It holds only sitecustomize."""
