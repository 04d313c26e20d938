"""Arithmetic on checkpoints. All of it streams, so a model need not fit in memory.

- `cast`: changes the floating-point type of weights.
- `statistics`: measures one tensor, or the distance between two.
- `excerpt`: picks the values of a tensor that are printed.
- `pairing`: finds the same tensor in two checkpoints, and reads tensors side by side.
- `difference`: compares two checkpoints.
- `mean`: averages the weights of several.
"""
