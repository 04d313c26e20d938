"""Dividing the object of a PyTorch file into parts: its networks, its optimizers, and the remaining tensors."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Omitted, Part, Role, whole_number
from ckpttool.formats.bounds import Quota, require_at_most, require_expansion, require_name, require_state
from ckpttool.formats.pytorch.optimizers import is_optimizer, with_roles
from ckpttool.nesting import ABSENT, Instance, Reference, bare
from ckpttool.tensor import Tensor

_Route: TypeAlias = tuple[Any, ...]
"""The keys and positions that lead from an object to a value inside it."""

ITERATION_KEYS = ("global_step", "step", "iteration")
_OTHER = "other"
_WORD = r"(?i)(?<![a-z])(?:{})s?(?![a-z])"
_OPTIMIZER_WORD = re.compile(_WORD.format("optim|optimi[sz]er[a-z]?"))
_NETWORK_WORD = re.compile(_WORD.format("model|state_dict|net|ema|weight|param"))
_BOOKKEEPING_WORD = re.compile(
    _WORD.format("callback|loop|scheduler|rng|random_state|scaler|hyper_parameter|hparam|arg|metric|history|losse")
)


def into_parts(value: Any, name: str, path: Path, stored_bytes: int) -> Checkpoint:
    """Return the checkpoint for a file's object.

    Args:
        value: The object, as `Resolver` makes it.
        name: What to call the part, if the whole object is one.
        path: The file.
        stored_bytes: The size of the checkpoint on disk, which bounds that of its tensors.

    Raises:
        ValueError: The checkpoint is past a limit.
    """
    divider = _Divider(value, path)
    if role := divider.role_of(value, ()):
        divider.add_part(value, name, role, prefix="")
        nesting = None
    else:
        nesting = divider.divide(value, ())
    parts = divider.parts
    if divider.other.tensors:
        parts[_OTHER] = divider.other
    checkpoint = Checkpoint(parts, iteration=_iteration(value, role), omitted=tuple(divider.omitted), nesting=nesting)
    require_expansion(checkpoint.nbytes, stored_bytes)
    require_state(checkpoint)
    return with_roles(checkpoint)


class _Divider:
    """Moves the tensors of an object into parts, and leaves references in their places."""

    def __init__(self, value: Any, path: Path) -> None:
        self.path = path
        self.parts: dict[str, Part] = {}
        self.other = Part(_OTHER, {}, "other", path=path)
        self.omitted: list[Omitted] = []
        self._tensors = Quota(limits.TENSORS, "tensors")
        self._text = Quota(limits.PICKLE_TEXT_BYTES, "bytes of text")
        self._holders: dict[int, bool] = {}
        _find_holders(value, self._holders)

    def divide(self, node: Any, route: _Route) -> Any:
        """Return the nesting of a value that is around the parts, or is one."""
        if _is_tensor(node):
            return self._take(node, route, self.other.tensors, _OTHER, "")
        if id(bare(node)) not in self._holders:
            return node
        if route and (role := self.role_of(node, route)):
            if role == "other":
                return self._take(node, route, self.other.tensors, _OTHER, "")
            name = self._unique(route, self.parts, reserved=_OTHER)
            self.add_part(node, name, role, prefix=f"{name}/")
            return Reference(name)
        return _with_children(node, lambda key, child: self.divide(child, (*route, key)))

    def role_of(self, node: Any, route: _Route) -> Role | None:
        """Return the role of a value that is one part, or None for a value that is around parts or has no tensors."""
        content = bare(node)
        if is_optimizer(content):
            return "optimizer"
        if _is_tensor(content):
            return "weights"
        tensors, nested = [], []
        for key, child in _children(content):
            if _is_tensor(child):
                tensors.append(bare(child))
            elif id(bare(child)) in self._holders:
                nested.append(key)
        if not (tensors or nested):
            return None
        if isinstance(node, Instance) and "_metadata" in node.attributes and tensors:  # only `state_dict()` sets that
            return "weights"
        name = str(route[-1]) if route else ""
        if _OPTIMIZER_WORD.search(name) and not self._holders[id(content)]:
            return "optimizer"
        if _BOOKKEEPING_WORD.search(name) and not _NETWORK_WORD.search(name):
            return "other"
        # A module may add a container of its own to its `state_dict`, under a key like those of its tensors.
        if not tensors or not all("." in str(key) or key == "_extra_state" for key in nested):
            return None
        is_scores = route and not _NETWORK_WORD.search(name) and all(tensor.shape == () for tensor in tensors)
        return "other" if is_scores else "weights"

    def add_part(self, node: Any, name: str, role: Role, prefix: str) -> None:
        """Make a part of all the tensors in `node`. `prefix` goes before the key of an omitted one."""
        tensors: dict[str, Tensor] = {}
        nesting = self._take(node, (), tensors, None, prefix)
        is_flat = nesting is ABSENT or (
            type(nesting) is dict and nesting == {key: Reference(key=key) for key in tensors}
        )
        if tensors or role == "optimizer":  # an optimizer without tensors still has its settings
            self.parts[name] = Part(name, tensors, role, path=self.path, nesting=None if is_flat else nesting)
        require_at_most(len(self.parts), limits.PARTS, "parts")

    def _take(self, node: Any, route: _Route, tensors: dict[str, Tensor], part: str | None, prefix: str) -> Any:
        """Move the tensors in `node` into `tensors`, and return its nesting."""
        if isinstance(node, Instance):
            value = self._take(node.value, route, tensors, part, prefix)
            return value if value is ABSENT else replace(node, value=value)
        if not _is_tensor(node):
            if id(node) not in self._holders:
                return node
            return _with_children(node, lambda key, child: self._take(child, (*route, key), tensors, part, prefix))
        self._tensors.spend()
        key = self._unique(route or ("tensor",), tensors)
        if isinstance(node, Omitted):
            self._text.spend(len(prefix))
            self.omitted.append(replace(node, key=prefix + key))
            return ABSENT
        tensors[key] = node
        return Reference(part, key)

    def _unique(self, route: _Route, taken: Container[str], reserved: str | None = None) -> str:
        """Return the name for a route. Two routes can spell the same one, as the keys 1 and "1" do."""
        name = ".".join(step.decode(errors="replace") if isinstance(step, bytes) else str(step) for step in route)
        while True:
            require_name(name)
            self._text.spend(len(name))
            if name not in taken and name != reserved:
                return name
            name += "_"


def _iteration(value: Any, role: Role | None) -> int | None:
    """Return the count of steps in the outermost dict. In a `state_dict`, a tensor of such a name is only a buffer."""
    if not isinstance(entries := bare(value), dict):
        return None
    for count in (bare(entries.get(key)) for key in ITERATION_KEYS):
        number = whole_number(count) if isinstance(count, Tensor) and role is None else count
        if isinstance(number, int | np.integer) and not isinstance(number, bool) and 0 <= number < 2**63:
            return int(number)
    return None


def _is_tensor(node: Any) -> bool:
    """Return whether a node is a tensor that belongs in a part. An array of text does not."""
    node = bare(node)
    return isinstance(node, Omitted) or (isinstance(node, Tensor) and node.dtype.kind not in "SU")


def _find_holders(node: Any, holders: dict[int, bool]) -> None:
    """Record the `id` of each container with a tensor or an optimizer in it, and whether there is an optimizer."""
    node = bare(node)
    if is_optimizer(node):
        holders[id(node)] = True
    for _, child in _children(node):
        if isinstance(child := bare(child), dict | list | tuple):
            _find_holders(child, holders)
        if id(child) in holders or _is_tensor(child):
            holders[id(node)] = holders.get(id(node), False) or holders.get(id(child), False)


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        yield from node.items()
    elif isinstance(node, list | tuple):
        yield from enumerate(node)


def _with_children(node: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Return a node with each child replaced by `function(key, child)`, or removed if that is `ABSENT`."""
    if isinstance(node, Instance):
        return replace(node, value=_with_children(node.value, function))
    children = {key: new for key, child in _children(node) if (new := function(key, child)) is not ABSENT}
    return children if isinstance(node, dict) else type(node)(children.values())
