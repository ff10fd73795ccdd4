"""All that touches the servers, calls and private names of TensorFlow."""
