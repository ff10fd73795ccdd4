"""Turns a pipeline into one that several workers can share without changing its data.

Planning is done in the trainer. `planner` chooses between two planners that don't import each
other: `ordered` keeps the order of a local run, and `unordered` gives that up. What both need is in
`common`, some of which the workers' shard_runner uses too.
"""
