"""The plug-in for PyTorch.

`trainer` runs in the user's training process. `runner` runs in the runners, which are the processes
that make the batches: on the service's workers, or forked from the trainer. `requests`,
`tensor_codec` and `private` serve both sides.
"""
