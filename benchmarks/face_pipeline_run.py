"""Time one run for `face_pipeline`, with this tree's ckpttool or with 0.1.0's, and print its two `Rates`.

The recipes and `Sampling` are imported through the modules that use them, which is the same in both.
"""

import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ckpttool.data.batches import prefetch
from ckpttool.data.face_batches import Augmentation, FaceBatches, FaceRecipe, Sampling
from ckpttool.data.faceset import open_faceset
from ckpttool.data.mask_batches import MaskBatches, MaskRecipe

RESOLUTION, BATCH_SIZE, WARM_UP, BATCHES = 256, 8, 3, 16

kind, face_type, path = sys.argv[1:]
faceset, sampling = open_faceset(Path(path)), Sampling(0, BATCH_SIZE)
if kind != "masks":  # SAEHD's default augmentation. A sample is one face, so a batch has those of src and of dst.
    src, dst = Augmentation(warp=True, flip=False), Augmentation(warp=True, flip=True)
    recipe = FaceRecipe(RESOLUTION, face_type, src, dst)
    if kind == "faces" and hasattr(recipe, "uses_eyes_mouth"):  # 0.1.0 makes these masks for every model
        recipe = replace(recipe, uses_eyes_mouth=False)
    source, samples = FaceBatches(faceset, faceset, recipe, sampling), 2 * BATCH_SIZE
else:
    source, samples = MaskBatches([faceset], MaskRecipe(RESOLUTION, face_type, False), sampling), BATCH_SIZE

with prefetch(source, 0) as batches:
    for _ in islice(batches, WARM_UP):
        pass
    start, cpu_start = time.perf_counter(), time.process_time()
    for _ in islice(batches, BATCHES):
        pass
    for seconds in (time.perf_counter() - start, time.process_time() - cpu_start):
        print(BATCHES * samples / seconds)
