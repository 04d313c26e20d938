"""Bounds on whatever a file can inflate, each well above real use. docs/limits.md lists them."""

HEADER_BYTES = 100_000_000  # the safetensors library's own bound
TENSORS = 1_000_000
RANK = 32
NESTING = 32
PICKLE_OBJECTS = 100_000_000
HISTORY_ROWS = 50_000_000
HISTORY_COLUMNS = 64
PARAMETERS = 10_000_000_000
ZIP_EXPANSION = 200  # times the zip's own size, for one that expands to more than ZIP_FREE_BYTES
ZIP_FREE_BYTES = 256_000_000
SHARDS = 99_999  # as many as five digits can number
