"""Running a model without training it: on one device, a batch at a time, and without changing any of its state."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckpttool.data.batches import Batch
from ckpttool.engines import use_engine
from ckpttool.engines.placement import Placement
from ckpttool.errors import WorkError
from ckpttool.families.family import Family, Inputs
from ckpttool.families.registry import user_family_errors
from ckpttool.models.portability import tensorflow_use_explained
from ckpttool.nn import ops
from ckpttool.nn.modes import substitute_weights
from ckpttool.tensor import Shape
from ckpttool.train.frozen_weights import freeze_weights

_BATCH_VALUES = 1 << 20
_BATCH_SIZES = (4, 32)


def run_model(model: Family, placement: Placement, function: Callable[[Inputs], Any], batch: Batch) -> Any:
    """Call a function of the model on the first device, and return its nested results as arrays.

    Whatever it assigns to a network's weights, such as batch norm's running statistics, is discarded.

    Raises:
        InputError: If a user's family fails, or needs another engine.
        WorkError: If the device fails or runs out of memory.
    """
    engine, family = placement.engine, type(model)
    try:
        with (
            use_engine(engine),
            user_family_errors(family),
            tensorflow_use_explained(family),
            placement.failures_explained(),
            placement.on_first_device(),
            substitute_weights(freeze_weights(engine, model.networks.values())),
        ):
            return engine.map_nest(engine.to_array, function({name: ops.constant(x) for name, x in batch.items()}))
    except WorkError as error:  # its own advice is about training
        raise WorkError(
            f"{placement} failed or ran out of memory while it ran the model. "
            "Close other programs that use it, or try another --device."
        ) from error


def batch_rows(count: int, inputs: Mapping[str, Shape]) -> list[list[int]]:
    """Split the numbers of `count` samples into batches of nearly equal size.

    The size follows from the shapes alone. The option `batch_size` would change the losses of a model with batch norm.
    """
    size = np.clip(_BATCH_VALUES // max(1, sum(map(math.prod, inputs.values()))), *_BATCH_SIZES)
    return [rows.tolist() for rows in np.array_split(np.arange(count), math.ceil(count / size))]
