"""The nesting of a PyTorch checkpoint: its containers and plain values, and the place of each tensor among them.

A nesting is a tree of dicts, lists, tuples and sets. Its leaves are None, booleans, numbers, text, bytes, NumPy's
scalars and arrays of text, and a `Reference` wherever a part or a tensor belongs. Any node but a key or a set's member
may be wrapped in an `Instance`. For `{"model": net.state_dict(), "epoch": 3, "loss": tensor(0.5)}`:

    checkpoint.nesting                 {"model": Reference("model"), "epoch": 3, "loss": Reference("other", "loss")}
    checkpoint.parts["model"].nesting  Instance(ORDERED_DICT, {"bias": Reference(key="bias")}, {"_metadata": ...})
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

# The types that `torch.load(weights_only=True)` rebuilds, each with what an `Instance` of it holds as its value.
ORDERED_DICT = "collections.OrderedDict"  # a dict. A `state_dict` has the attribute "_metadata"
COUNTER = "collections.Counter"  # a dict
BYTEARRAY = "builtins.bytearray"  # bytes
SIZE = "torch.Size"  # a tuple of integers
DEVICE = "torch.device"  # text, such as "cuda:0"
DTYPE = "torch.dtype"  # text, such as "float16"
PARAMETER = "torch.nn.Parameter"  # a reference to a tensor. It has the attribute "requires_grad"

# Every value's path repeats the keys above it, so long keys over many values could fill the memory.
_PATH_CHARACTERS, _ALL_PATH_CHARACTERS = 300, 5_000_000
_ENTRY_CHARACTERS = 50  # what an entry counts as, besides the path above it

ABSENT: Any = object()
"""What the function given to `substitute` returns to have an entry removed."""


@dataclass(frozen=True)
class Reference:
    """The place of a part or a tensor in a nesting.

    Attributes:
        part: The part's name. None in a part's own nesting, which refers only to that part's tensors.
        key: The tensor's key, or None for the whole part.
    """

    part: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class Instance:
    """An object of a class, as inert data. A writer that cannot restore the class stores only the `value`.

    Attributes:
        type: The dotted name of the class: one of this module's constants, or any other such as "argparse.Namespace".
        value: The nearest plain value, such as the dict of a Namespace's attributes or the text of a path.
        attributes: What else restores the object, for the classes that this module names.
    """

    type: str
    value: Any
    attributes: dict[str, Any] = field(default_factory=dict)


def substitute(nesting: Any, function: Callable[[Reference], Any]) -> Any:
    """Return a copy of a nesting with each reference replaced by `function(reference)`, or removed if that is `ABSENT`.

    A `state_dict` stores each tensor under its own key. So where a reference gets another key, such an entry does too.
    """
    match nesting:
        case Reference():
            return function(nesting)
        case Instance():
            value = substitute(nesting.value, function)
            return value if value is ABSENT else replace(nesting, value=value)
        case dict():
            entries = ((key, old, substitute(old, function)) for key, old in nesting.items())
            return {_entry_key(key, old, new): new for key, old, new in entries if new is not ABSENT}
        case list() | tuple():
            return type(nesting)(new for old in nesting if (new := substitute(old, function)) is not ABSENT)
    return nesting


def _entry_key(key: Any, old: Any, new: Any) -> Any:
    old, new = bare(old), bare(new)
    is_own_key = isinstance(old, Reference) and isinstance(key, str) and old.key == key
    return new.key if is_own_key and isinstance(new, Reference) else key


def bare(node: Any) -> Any:
    """Return a node without any `Instance` around it."""
    while isinstance(node, Instance):
        node = node.value
    return node


def plain(nesting: Any) -> Any:
    """Return a copy of a nesting with every `Instance` replaced by its value."""
    match node := bare(nesting):
        case dict():
            return {key: plain(item) for key, item in node.items()}
        case list() | tuple():
            return type(node)(map(plain, node))
    return node


def plain_values(nestings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return what the nestings hold besides references, by dotted path. Each is paired with its own path.

    A list of numbers is one value. So is a container whose entries would make the paths too many.
    """
    values: dict[str, Any] = {}
    room = _ALL_PATH_CHARACTERS

    def add(path: str, node: Any) -> None:
        nonlocal room
        is_branch = isinstance(node, dict) or (
            isinstance(node, list | tuple) and any(isinstance(bare(x), dict | list | tuple | Reference) for x in node)
        )
        if not is_branch:
            if path and not isinstance(node, Reference):
                values[path] = plain(node)
        elif (cost := len(node) * (len(path) + _ENTRY_CHARACTERS)) > room and path:
            if rest := plain(substitute(node, lambda _reference: ABSENT)):
                values[path] = rest
        else:
            room -= cost
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                add(f"{path}.{key}"[-_PATH_CHARACTERS:] if path else str(key), bare(child))

    for start, nesting in nestings:
        add(start, bare(nesting))
    return values


def with_entries(nesting: Any, entries: dict[str, Any]) -> Any:
    """Return a nesting with `entries` added to its outermost dict. If they do not fit there, it goes under "rest"."""
    if not entries:
        return nesting
    if isinstance(nesting, Instance) and isinstance(nesting.value, dict) and entries.keys().isdisjoint(nesting.value):
        return replace(nesting, value=nesting.value | entries)
    if isinstance(nesting, dict) and entries.keys().isdisjoint(nesting):
        return nesting | entries
    name = "rest"
    while name in entries:
        name += "_"
    return entries if nesting is ABSENT else {name: nesting} | entries
