"""What can still be said of a model whose `data.dat` is lost."""

from ckpttool.checkpoint import Checkpoint
from ckpttool.families.inference import Inference, infer_options


def inferred_options(checkpoint: Checkpoint) -> Inference | None:
    """None if the options are stored, or the shapes tell nothing."""
    if checkpoint.iteration is not None or checkpoint.has_one_namespace:
        return None
    found = infer_options(checkpoint.family, checkpoint.parts)
    return found if found.options else None
