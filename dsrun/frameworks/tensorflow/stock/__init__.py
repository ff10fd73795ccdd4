"""TensorFlow's own dispatcher and worker, and their readers: dds and parameter servers."""
