"""One of two JAX processes, which no launcher has started. It prints its share."""

import sys

import jax

import dsrun

address, process = sys.argv[1:]
loader = dsrun.DataLoader(range(8), 4)
jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
print("share", [batch.tolist() for batch in loader])
