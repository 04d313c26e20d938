"""Reading a pickle of arbitrary objects as inert records. Nothing that it names is imported or called."""

import pickle
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ckpttool import limits
from ckpttool.formats.bounds import require_at_most, require_name
from ckpttool.formats.pickles.machine import Budget, Machine, push
from ckpttool.formats.pickles.stand_ins import LongBytes
from ckpttool.formats.source import Source

_GETATTR, _GETITEM, _TYPE = "builtins.getattr", "_operator.getitem", "builtins.type"


@dataclass(frozen=True, slots=True)
class Name:
    """A class, a function or a constant, by its dotted name."""

    dotted: str


@dataclass(eq=False, slots=True)
class Object:
    """The result of a call that was never made.

    Attributes:
        name: The dotted name of the class or function.
        arguments: What it would be called with.
        state: What the result's `__setstate__` would get. That is usually the dict of its attributes.
        items: What would be appended to the result.
        entries: The keys and values that would be set in the result, in turns.
    """

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)


class LongOldString(LongBytes):
    """A long string of Python 2, which may be text or bytes."""


def old_string(data: bytes) -> str | bytes:
    """Return a string of Python 2 as text if it is valid UTF-8, and otherwise as bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


class ObjectMachine(Machine):
    """A pickle interpreter that makes a `Name` of every global, and an `Object` of every call.

    Args:
        source: The file.
        stream: The file's stream, at the start of a pickle.
        budget: The quotas to draw on.
        load_persistent: Returns the value for a persistent ID, by which a pickle refers to data outside itself.
    """

    def __init__(self, source: Source, stream: BinaryIO, budget: Budget, load_persistent: Callable[[Any], Any]) -> None:
        super().__init__(source, stream, source.size, budget, (), ())
        self.load_persistent = load_persistent
        self.operations = self.operations | _OPERATIONS
        self._names: dict[str, Name] = {}
        # Pickle itself uses these to spell a nested class or a method, a generic type, and the type of None.
        # Each counts the uses that do more.
        self._lookups = {_GETATTR: 0, _GETITEM: 0, _TYPE: 0}

    def names(self, *, is_complete: bool) -> list[str]:
        """Return the dotted names that the pickle would import. An incomplete one may end in the middle of a lookup."""
        return [name for name in self._names if name not in self._lookups or (is_complete and self._lookups[name])]

    def find_global(self, module: str, name: str) -> Name:
        require_name("".join((module, name)))
        # Protocol 2 spells the standard library as Python 2 did.
        dotted = ".".join(NAME_MAPPING.get((module, name)) or (IMPORT_MAPPING.get(module, module), name))
        self.budget.text.spend(len(dotted))
        found = self._names.setdefault(dotted, Name(dotted))
        require_at_most(len(self._names), limits.PYTORCH_IMPORTS, "imported names")
        return self._used(found)

    def get(self, opcode: bytes, width: int) -> Any:
        value = self.memo.get(self.unsigned(width))
        return self._used(value) if type(value) is Name else value

    def _used(self, name: Name) -> Name:
        if name.dotted in self._lookups:
            self._lookups[name.dotted] += 1
        return name

    def call(self, function: Any, arguments: Any) -> Any:
        """Return the record of a call."""
        if type(arguments) is not tuple:
            raise ValueError("a call's arguments are not a tuple")
        if type(function) is not Name:
            return Object(function.name, arguments)
        match function.dotted, arguments:
            case "builtins.getattr", (Name(owner) | Object(owner), str(attribute)) if owner not in self._lookups:
                self._lookups[_GETATTR] -= 1
                return self.find_global(owner, attribute)
            case "_operator.getitem", (Name(generic) as name, _) if generic.startswith("typing."):
                self._lookups[_GETITEM] -= 1
                return name
            case "builtins.type", (None,):
                self._lookups[_TYPE] -= 1
                return self.find_global("types", "NoneType")
            case "copyreg._reconstructor", (Name(kind), _, content):
                return Object(kind, () if content is None else (content,))
        return Object(function.dotted, arguments)

    def reduce(self) -> Any:
        arguments = self.stack.pop()
        return self.call(self.stack.pop(), arguments)

    def call_marked(self) -> Any:
        function, *arguments = self.pop_marked()
        return self.call(function, tuple(arguments))

    def build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not Object:
            raise ValueError("it sets the state of something that has none")
        self.stack[-1].state = state

    def append(self, items: list[Any]) -> None:
        list.extend(target.items if type(target := self.stack[-1]) is Object else target, items)

    def set_items(self, items: list[Any]) -> None:
        if type(self.stack[-1]) is Object:
            self.stack[-1].entries += items
        else:
            super().set_items(items)

    def read_old_string(self, width: int) -> Any:
        data = self.read_string(width, text=False)
        return old_string(data) if type(data) is bytes else LongOldString(data.source, data.offset, data.length)

    def read_decimal(self) -> int:
        digits = self.line()
        return digits == "01" if digits in ("00", "01") else int(digits.removesuffix("L"))


_OPERATIONS: dict[bytes, Callable[[Any], object]] = {
    pickle.BINPERSID: push(lambda m: m.load_persistent(m.stack.pop())),
    pickle.NEWOBJ: push(ObjectMachine.reduce),
    pickle.NEWOBJ_EX: push(lambda m: m.call(*m.pop(3)[:2])),
    # Python 2 wrote these, even in protocol 2.
    pickle.SHORT_BINSTRING: push(lambda m: m.read_old_string(1)),
    pickle.BINSTRING: push(lambda m: m.read_old_string(4)),
    pickle.INT: push(ObjectMachine.read_decimal),
    pickle.LONG: push(ObjectMachine.read_decimal),
    pickle.OBJ: push(ObjectMachine.call_marked),
    pickle.INST: push(lambda m: m.call(m.find_global(m.line(), m.line()), tuple(m.pop_marked()))),
}
