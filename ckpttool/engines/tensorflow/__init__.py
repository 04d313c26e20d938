"""The TensorFlow engine. It traces functions into graphs. Importing these modules does not yet import TensorFlow.

engine.py, operations.py   the `Engine` and its operations
placement.py, devices.py   the `Placement`, and the GPUs that it can claim
loading.py                 importing TensorFlow on first use
winograd.py                speed on a CPU
"""
