"""The plug-ins. No other package imports TensorFlow or torch."""
