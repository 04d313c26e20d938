"""The file formats: bytes to a `Checkpoint` and back, with no knowledge of models or of where files are stored.

`format.py` defines the interface, and `registry.py` lists the formats: `leras/` (DeepFaceLab's), `safetensors/`,
`tensorflow/`, `keras/`, `onnx/` and `npz.py`. The other modules serve several of them.
"""
