"""Training data: facesets and .npz arrays, turned into batches that depend only on the seed and the iteration.

- Batches: `batches` has the interface, the sample order and prefetching. `arrays`, `face_batches` and `mask_batches`
  are the three sources.
- Reading faces: `faceset` opens a folder or a pack, using `face`, `jpeg` and `face_cache`.
- Preparing a sample: `alignment`, `masks`, `augment` and `color`.
- Without augmentation: `held_out` has the samples on which models are scored, and `pictures` those to predict from.
- `drawn` makes cartoon faces for the demo.

Only `batches` and `arrays` work without OpenCV. It is slow to import, so the other modules are imported on demand.
"""
