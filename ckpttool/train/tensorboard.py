"""A run's losses, rates and previews for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ckpttool.errors import InputError
from ckpttool.train.saver import Saved


class Board:
    """Its step is the iteration. What an earlier run logged past `iteration`, and never saved, is hidden."""

    def __init__(self, folder: Path, iteration: int) -> None:
        try:
            import PIL  # noqa: F401  (tensorboardX would miss it only at the first preview)
            from tensorboardX import SummaryWriter
        except ImportError as error:
            raise InputError("--tensorboard needs more packages. Install ckpt with its `tensorboard` extra.") from error
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads files in the order of their names, which hold only the second otherwise.
            suffix = f".{len(list(folder.iterdir())):06}"
            self._writer = SummaryWriter(str(folder), purge_step=iteration + 1, flush_secs=10, filename_suffix=suffix)
        except OSError as error:
            raise InputError(f"{folder}: cannot be written ({error.strerror}). Give a folder for the logs.") from error

    def stepped(self, iteration: int, losses: Mapping[str, float], rates: Mapping[str, float]) -> None:
        for group, values in (("loss", losses), ("rate", rates)):
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, iteration)

    def saved(self, saved: Saved) -> None:
        import cv2

        if saved.preview:
            picture = cv2.imdecode(np.frombuffer(saved.preview, np.uint8), cv2.IMREAD_COLOR_RGB)
            self._writer.add_image("preview", picture, saved.iteration, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()
