"""Bytes to tensors and back, one module a format. Nothing here knows a model or where files live."""
