"""Bounds on whatever a file can inflate, each well above real use. docs/formats.md lists them."""

HEADER_BYTES = 100_000_000  # the safetensors library's own bound
TENSORS = 1_000_000
RANK = 32
NESTING = 32
PICKLE_OBJECTS = 100_000_000
HISTORY_ROWS = 50_000_000
HISTORY_COLUMNS = 64
PARAMETERS = 10_000_000_000
