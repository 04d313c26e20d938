"""The file formats: bytes to a `Checkpoint` and back, with no knowledge of models or of where files are stored.

`format.py` defines the interface, and `registry.py` lists the formats: `leras/` (DeepFaceLab's), `safetensors/`,
`pytorch/`, `tensorflow/`, `keras/`, `onnx/` and `npz.py`. The other modules serve several of them:

    source.py        reading a file lazily, and writing one
    bounds.py        the checks on untrusted input
    signatures.py    telling what a file is from its first bytes
    roles.py         telling weights from optimizer state by their names
    hugging_face.py  the files beside the weights in a Hugging Face folder
    pickles/, zips/, protobuf.py   the containers and encodings in which formats store their data
"""
