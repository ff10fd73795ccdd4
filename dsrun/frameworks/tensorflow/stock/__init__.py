"""TensorFlow's own dispatcher and worker. This code runs in those servers' processes.

Their readers are in trainer.stock.
"""
