"""The engine "mlp": a member's graph of operators, run for many members with no autograd.

`tracing` watches `forward` and, with the table in `calls`, writes down its `nodes`. `program` walks
them once, and each of `operators` adds its kernel calls to a list. `memory` gives those calls their
buffers, and `block` runs the list for every batch.
"""
