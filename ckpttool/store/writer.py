"""The one way in which a checkpoint is written."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import CkptError, InputError, WorkError
from ckpttool.store import commit, disk
from ckpttool.store.history import set_staging_aside
from ckpttool.store.location import Location
from ckpttool.store.lock import locked
from ckpttool.store.site import SIDECAR
from ckpttool.store.staging import content_of, copy_of, stage
from ckpttool.tensor import Array, Tensor

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer:
    """Saves to one location, whose lock is held. Made by `writing`."""

    def __init__(self, location: Location, *, keep: bool) -> None:
        self.location = location
        self.site = location.site
        self.saves = 0
        self.kept: Path | None = None
        self.stamps = location.stamps()
        self._must_keep = keep and bool(self.stamps)

    def save(
        self, checkpoint: Checkpoint, attachments: Mapping[str, bytes] | None = None, *, finite_only: bool = False
    ) -> None:
        """Replace what is there, whole or not at all. `attachments` go into the sidecar, by name."""
        if finite_only or self.stamps:
            checkpoint = checkpoint.map(self._finite)
        contents = {f"{SIDECAR}/{name}": content_of(data) for name, data in (attachments or {}).items()}
        contents |= self.location.contents(checkpoint)
        try:
            if self._must_keep and self.location.stamps() == self.stamps:
                self._keep_current_state()
            receipts = stage(self.site, contents)
            if self.location.stamps() != self.stamps:
                raise self._yield_to_other_writer()
            commit.apply(self.site, commit.publish(self.site, receipts, self.stamps.keys() - contents.keys()))
        except OSError as error:
            raise self._failure(error) from error
        finally:
            with suppress(OSError):  # the next writer tidies up otherwise
                if not commit.is_published(self.site):
                    disk.remove(self.site.staging)
        self.stamps = self.location.stamps()
        self.saves += 1

    def _keep_current_state(self) -> None:
        # A copy and not a link: users copy over live files in place, which would change a link too.
        stage(self.site, {suffix: copy_of(path) for suffix, path in self.location.files().items()})
        self.kept = set_staging_aside(self.site, "replaced")
        self._must_keep = False

    def _yield_to_other_writer(self) -> WorkError:
        entry = set_staging_aside(self.site, "unsaved")
        return WorkError(
            f"{self.location.path}: another program changed the model meanwhile, so ckpt left it alone. "
            f"This save is in {entry}; close DeepFaceLab before you try again."
        )

    def _finite(self, part: Part, key: str, tensor: Tensor) -> Tensor:
        def check(chunk: Array) -> Array:
            if not np.isfinite(chunk).all():
                raise WorkError(
                    f"{self.location.path}: not saved, because {part.name}/{key} holds NaN or infinity, "
                    "which never replace a saved model. What was there is intact."
                )
            return chunk

        return tensor.map(check) if tensor.is_float else tensor

    def _failure(self, error: OSError) -> WorkError:
        remedy = "Free some space" if error.errno in _OUT_OF_SPACE else "Check the disk and close programs that use it"
        state = "What was there is intact"
        with suppress(OSError):
            if commit.is_published(self.site):
                state = "The save itself is complete, and the next ckpt command that writes here moves it into place"
        return WorkError(f"{self.location.path}: saving failed ({error.strerror}). {state}. {remedy}, then try again.")


@contextmanager
def writing(location: Location, *, overwrite: bool, keep: bool) -> Iterator[Writer]:
    """Take the lock and finish any interrupted save. With `keep`, what is first replaced goes into the history."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(location.site))
            commit.recover(location.site)
        except OSError as error:
            raise _unwritable(location, error) from error
        if not overwrite and (existing := list(location.files().values())):
            raise InputError(f"{existing[-1]}: already exists. Choose another destination, or replace it with --force.")
        yield Writer(location, keep=keep)


def _unwritable(location: Location, error: OSError) -> CkptError:
    if error.errno in _OUT_OF_SPACE:
        return WorkError(f"{location.path}: cannot be written ({error.strerror}). Free some space, then try again.")
    return InputError(f"{location.path}: cannot be written ({error.strerror}). Choose a place that you may write to.")
