"""Limits that keep a small file from exhausting memory or time. Each is well above real use.

docs/limits.md says what each one bounds.
"""

# Any format
HEADER_BYTES = 100_000_000  # the safetensors library's own bound
JSON_VALUES = 5_000_000
TENSORS = 500_000
RANK = 32
TENSOR_VALUES = 2**48
NAME_CHARACTERS = 4_096
NESTING = 32
INTEGER_BYTES = 1_024
ODD_KEYS = 5_000
SHARDS = 99_999  # shard numbers have five digits

# A model
PARAMETERS = 10_000_000_000
PARTS = 10_000
OPTIONS = 10_000
OPTION_VALUES = 1_000_000
EXTRA_VALUES = 10_000_000

# A model's loss history
HISTORY_ROWS = 50_000_000
HISTORY_COLUMNS = 64
HISTORY_VALUES = 100_000_000
HISTORY_BLOCKS = 100_000  # runs of consecutive rows of the same length

# Pickles
PICKLE_STEPS = 1_500_000
PICKLE_MEMO_INDEX = 1_000_000_000
PICKLE_TEXT_BYTES = 100_000_000
PICKLE_EXPANSION = 16  # times the pickle's own size, on top of PICKLE_FREE_BYTES
PICKLE_FREE_BYTES = 16_000_000
PICKLE_FREE_VALUES = 100_000
PYTORCH_IMPORTS = 10_000
# For each this many bytes, a PyTorch checkpoint gets another PICKLE_STEPS and PICKLE_TEXT_BYTES.
PYTORCH_BYTES_PER_ALLOWANCE = 4_000_000_000

# Zips and .npz
ZIP_LIST_BYTES = 32_000_000
ZIP_EXPANSION = 200  # times the zip's own size, if it expands to more than ZIP_FREE_BYTES
ZIP_FREE_BYTES = 256_000_000
NPY_HEADER_BYTES = 10_000  # NumPy's own bound

# Hugging Face folders
COMPANIONS = 1_000  # the small files that are copied with the weights
COMPANION_BYTES = 100_000_000
TRAINER_STEPS = 2_000_000  # the latest steps, whose losses are read

# TensorFlow and ONNX
PROTOBUF_FIELDS = 1_000_000

# ONNX
ONNX_BYTES = 2**31 - 1  # Protobuf's own bound

# The process that runs the HDF5 library
HDF5_STEP_SECONDS = 3  # of processor time, for one group, dataset or row of chunks
HDF5_MEMORY_BYTES = 600_000_000

# Faces
# For each this many bytes of pictures, a faceset.pak gets another PICKLE_STEPS and PICKLE_TEXT_BYTES.
PAK_BYTES_PER_ALLOWANCE = 32_000_000
PICTURE_BYTES = 256_000_000
PICTURE_SIDE = 8_192
SHEET_ROWS = 500  # the faces on a sheet, which is held in memory
JPEG_SEGMENTS = 100_000  # the marker segments, such as metadata, before the pixel data
