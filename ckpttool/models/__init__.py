"""Operations that join a stored `Checkpoint` and the `Family` that describes it.

- `loading.py`: building a model and filling it with a checkpoint's values
- `fit.py`: checking that stored tensors have the keys and shapes that a model expects
- `slots.py`: finding, resetting and carrying over the optimizer slots of a network
- `surgery.py`: replacing, swapping and reinitializing parts
- `growth.py`: putting a model's weights and slots into a larger model
- `graph.py`: listing a model's layers with their output shapes
- `recording.py`: recording a model as an ONNX graph
- `portability.py`: finding out whether a user's model is written for TensorFlow alone
"""
