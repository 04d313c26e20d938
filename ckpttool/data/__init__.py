"""Facesets and ready arrays, turned into batches that depend on nothing but the seed and the iteration."""
