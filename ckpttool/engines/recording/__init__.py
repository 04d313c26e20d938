"""The engine that `ckpt export` uses. It computes nothing, and records each operation as a node of an ONNX graph.

graph.py       `Node`, which is this engine's value, and `BatchSize`, the one size that a graph leaves free
operations.py  the operations of `nn.ops`, as ONNX operators
engine.py      the `Engine`

`formats/onnx/writer.py` turns the nodes into a file.
"""
