"""The public functions behind the commands: one module per command, named after it. They print nothing.

`opening.py` and `saving.py` hold what the commands share for reading their input and writing their output.
`running.py` holds what `predict` and `eval` share.
`selection.py` chooses and renames tensors.
"""
