"""Plans streams whose order is free. This code runs in the trainer.

Each worker runs the whole pipeline, with *gates* that let only its own share of the data through.
"""
