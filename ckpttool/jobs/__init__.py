"""The public functions behind the commands: one module per command, named after it. They print nothing.

The other modules are:

    opening.py, saving.py  what the commands share for reading their input and writing their output
    running.py             what `predict` and `eval` share
    selection.py           choosing and renaming tensors, for `convert`
    prune_run.py           `prune --run`
    stripping.py           what its `--strip-optimizers` may delete
    watched_model.py       what the page of `watch --serve` shows
"""
