"""The PyTorch engine. It runs functions eagerly. Importing any of these modules imports PyTorch.

engine.py, operations.py, variables.py   the `Engine`, its operations, and its copy-on-write variables
updates.py                               applying an optimizer's update in place
placement.py, devices.py                 the `Placement`, and the GPUs that it can claim
transfers.py, workers.py, failures.py    copies to and from a GPU; `torch.distributed`; explaining errors
compiling.py, fused_*.py                 `torch.compile` for updates and for objectives, on a GPU
winograd.py                              speed on a CPU
"""

from ckpttool.engines.allocator import ask_for_huge_pages

ask_for_huge_pages()
