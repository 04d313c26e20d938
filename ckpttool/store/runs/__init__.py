"""The checkpoints that another program has left over a whole training run.

`names` tells from a name whether a checkpoint is one of a numbered series, and `search` finds the runs under a folder.
`contents` sums up what a checkpoint holds, and `records` reads what a run says about its own checkpoints. `removal`
deletes one, or its optimizer state.
"""
