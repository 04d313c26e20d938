"""Time `export` on the default SAEHD against `convert`, and its files under ONNX Runtime against DeepFaceLab's."""

import shutil
import time
from pathlib import Path

from measure import CKPT, compare, run, spread

REFERENCE = Path(__file__).parents[1] / "tests" / "reference"


def main(work: Path) -> None:
    folder, out = work / "model", work / "out"
    run([*CKPT, "init", "saehd", folder])

    def reset() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    for dtype in "float32", "float16":
        export = [*CKPT, "export", folder, out / "m.dfm", "--dtype", dtype]
        reset()
        peak, size = run(export).megabytes, (out / "m.dfm").stat().st_size / 1e6
        convert = [*CKPT, "convert", folder, out / "m.safetensors", "--no-optimizer", "--dtype", dtype]
        title = f"export of the default SAEHD, {dtype}: {size:.0f} MB; peak memory / size {peak / size:.2f}"
        compare(title, export, {"convert --no-optimizer": convert}, rounds=5, reset=reset)

    # Only tiny files from DeepFaceLab are at hand.
    theirs = sorted((REFERENCE / "exports").glob("*.dfm"))
    for file in theirs:
        run([*CKPT, "export", REFERENCE / "folders" / file.stem, work / file.name])
    print("ONNX Runtime on one thread, one face")
    for file in theirs:
        ours, peer = zip(*(map(seconds_per_face, (work / file.name, file)) for _ in range(7)), strict=True)
        ratios = spread([our / their for our, their in zip(ours, peer, strict=True)])
        print(f"  {file.stem:<28}{1000 * min(ours):6.2f} ms  ckpt / DeepFaceLab's: time {ratios}")


def seconds_per_face(file: Path, count: int = 100) -> float:
    # Imported late, because a child's reported peak memory is at least that of its parent.
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    shapes = {each.name: [1, *each.shape[1:]] for each in session.get_inputs()}
    feed = {name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}
    session.run(None, feed)
    start = time.process_time()
    for _ in range(count):
        session.run(None, feed)
    return (time.process_time() - start) / count
