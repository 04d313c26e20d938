"""A pickle machine that only builds data, and leaves array contents in the file."""

import bisect
import pickle
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.pickles import rows
from ckpttool.formats.pickles.payloads import LongBytes, LongText, decode_text, loaded
from ckpttool.formats.pickles.stand_ins import STAND_INS, ArrayStandIn, DTypeStandIn, checked_key
from ckpttool.formats.source import Source
from ckpttool.tensor import Tensor

_INLINE_BYTES = 1024
_NAME_BYTES = 256
_PASS_THROUGH = (str, int, float, bytes, type(None), Tensor)
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


def read_pickle(
    source: Source,
    start: int = 0,
    end: int | None = None,
    *,
    tables: Collection[str] = (),
    integer_enums: Collection[str] = (),
) -> tuple[Any, int]:
    """The value pickled at `start`, and the offset just past it.

    Arrays come back as lazy `Tensor`s, and a list under a dict key named in `tables` as a `Table`.
    The classes in `integer_enums`, given by dotted name, come back as `int`.
    """
    with source.open() as stream:
        stream.seek(start)
        machine = _Machine(source, stream, source.size if end is None else end, tables, integer_enums)
        try:
            return machine.run(), stream.tell()
        except EOFError as error:
            raise DamageError(source.path, "truncated", "the file is cut short") from error
        except _MALFORMED as error:
            detail = f": {error}" if type(error) is ValueError else ""
            cause = f"the pickle is damaged at byte {stream.tell():,}{detail}"
            raise DamageError(source.path, "malformed", cause) from error


def salvage_dict(source: Source, start: int = 0, *, tables: Collection[str] = ()) -> dict[Any, Any]:
    """Of a damaged pickle of a dict, the entries that stand whole before the damage. A table may be cut short."""
    with source.open() as stream:
        stream.seek(start)
        machine = _Machine(source, stream, source.size, tables, ())
        try:
            content = machine.run()
        except (EOFError, DamageError, *_MALFORMED):
            return machine.finished_entries()
    return content if isinstance(content, dict) else {}


class _Machine:
    def __init__(
        self, source: Source, stream: BinaryIO, end: int, tables: Collection[str], integer_enums: Collection[str]
    ) -> None:
        self.source = source
        self.stream = stream
        self.end = min(end, source.size)
        self.tables = tables
        self.globals: dict[str, Callable[..., Any]] = STAND_INS | dict.fromkeys(integer_enums, int)
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.memo_size = 0
        self.memoized_runs: list[tuple[int, rows.Run]] = []
        self.budget = 0

    def run(self) -> Any:
        start = self.stream.tell()
        while (opcode := self.stream.read(1)) != pickle.STOP:
            if opcode not in _OPERATIONS:
                raise self.stray(opcode)
            _OPERATIONS[opcode](self)
        if self.stream.tell() > self.end:
            raise EOFError
        self.set_budget(self.stream.tell() - start)
        return self.finish(self.stack.pop(), 0)

    def set_budget(self, nbytes: int) -> None:
        # Honest sharing is modest; without a budget, a few shared lists could unfold into billions of values.
        self.budget = min(nbytes + 100_000, limits.PICKLE_OBJECTS)

    def finished_entries(self) -> dict[Any, Any]:
        """After a failed run: the outermost dict's entries, with those that still wait on the stack to be set."""
        bottom, waiting, *_ = *self.outer_stacks, self.stack, []
        if not (bottom and isinstance(bottom[0], dict)):
            return {}
        items = [*chain.from_iterable(bottom[0].items()), *(bottom[1:] or waiting)]
        self.set_budget(self.stream.tell())
        entries = {}
        with suppress(*_MALFORMED):
            for at in range(0, len(items) - 1, 2):
                key, value, *following = items[at : at + 3]
                # Any other value may still have been growing, unless the next key follows it.
                if not (following or isinstance(value, ArrayStandIn | np.generic | rows.TableStandIn)):
                    break
                entries[checked_key(key)] = self.finish(value, 1)
        return entries

    def stray(self, opcode: bytes) -> Exception:
        if not opcode:
            return EOFError()
        if opcode == b"\0":
            cause = f"zeros stand in place of data at byte {self.stream.tell() - 1:,}, as after a power cut"
            return DamageError(self.source.path, "zero-filled", cause)
        return ValueError(f"opcode 0x{opcode.hex()} does not describe plain data")

    def finish(self, value: Any, depth: int) -> Any:
        """Replace the stand-ins inside `value` by what they stand for."""
        self.budget -= 1
        if self.budget < 0:
            raise ValueError("it unfolds into too many values")
        if isinstance(value, _PASS_THROUGH):
            return value
        if depth >= limits.NESTING:
            raise ValueError(f"it nests deeper than {limits.NESTING} levels")
        match value:
            case ArrayStandIn(tensor=Tensor() as tensor):
                return tensor
            case rows.TableStandIn():
                return value.finish()
            case dict():
                return {self.finish(key, depth + 1): self.finish(item, depth + 1) for key, item in value.items()}
            case list() | tuple() | set():
                return type(value)([self.finish(item, depth + 1) for item in value])
        if isinstance(value := loaded(value), str | bytes | np.generic):
            return value
        raise ValueError("it holds something that is not data")

    def take(self, count: int) -> bytes:
        data = self.stream.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def signed(self, width: int) -> int:
        if width > _INLINE_BYTES:
            raise ValueError("an integer is too long")
        return int.from_bytes(self.take(width), "little", signed=True)

    def payload(self, width: int, *, text: bool) -> Any:
        length = self.unsigned(width)
        if length <= _INLINE_BYTES:
            return decode_text(self.take(length)) if text else self.take(length)
        offset = self.stream.tell()
        if offset + length > self.end:
            raise EOFError
        self.stream.seek(offset + length)
        return (LongText if text else LongBytes)(self.source, offset, length)

    def line(self) -> str:
        line = self.stream.readline(_NAME_BYTES)
        if len(line) < _NAME_BYTES and not line.endswith(b"\n"):
            raise EOFError
        return line.decode(errors="replace").rstrip("\n")

    def mark(self) -> None:
        if len(self.outer_stacks) > 2 * limits.NESTING:
            raise ValueError(f"it nests deeper than {limits.NESTING} levels")
        self.outer_stacks.append(self.stack)
        self.stack = []

    def pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def put(self, index: int) -> None:
        if index > limits.PICKLE_OBJECTS:
            raise ValueError(f"a memo index is past the limit of {limits.PICKLE_OBJECTS:,}")
        self.memo_size += index not in self.memo
        self.memo[index] = self.stack[-1]

    def get(self, index: int) -> Any:
        if index in self.memo:
            return self.memo[index]
        first, run = self.memoized_runs[bisect.bisect(self.memoized_runs, index, key=lambda entry: entry[0]) - 1]
        return run.values[index - first].tolist()

    def new_list(self) -> Any:
        if self.stack and isinstance(self.stack[-1], str) and self.stack[-1] in self.tables:
            return rows.TableStandIn()
        is_row = self.outer_stacks and self.outer_stacks[-1] and type(self.outer_stacks[-1][-1]) is rows.TableStandIn
        return (is_row and self.run_of_rows()) or []

    def run_of_rows(self) -> rows.Run | None:
        start = self.stream.tell()
        run = rows.match_run(pickle.EMPTY_LIST + self.stream.read(rows.WINDOW_BYTES))
        self.stream.seek(start + run.nbytes - 1 if run else start)
        if run and run.memo:
            first = self.memo_size if run.memo == pickle.MEMOIZE else int.from_bytes(run.memo[1:], "little")
            self.memoized_runs.append((first, run))
            self.memo_size += len(run.values)
        return run

    def append(self, items: list[Any]) -> None:
        list.extend(self.stack[-1], items)

    def set_items(self, items: list[Any]) -> None:
        dict.update(self.stack[-1], zip(map(checked_key, items[::2]), items[1::2], strict=True))

    def add_members(self, items: list[Any]) -> None:
        set.update(self.stack[-1], map(checked_key, items))

    def find_global(self, module: str, name: str) -> Callable[..., Any]:
        dotted = ".".join((module, name))
        if dotted.startswith("torch."):
            cause = f"this is a PyTorch pickle (it names {dotted}), which ckpt does not read"
            raise DamageError(self.source.path, "not-a-checkpoint", cause, "Export it to safetensors from PyTorch.")
        if dotted not in self.globals:
            cause = f"the pickle names {dotted}, which is code and not data; ckpt ran none of it"
            raise DamageError(self.source.path, "unsafe-pickle", cause, "Do not open this file in DeepFaceLab.")
        return self.globals[dotted]

    def reduce(self) -> Any:
        # The only callables that ever reach the stack are those of `find_global`.
        stand_in, arguments = self.pop(2)
        return stand_in(*arguments)

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], ArrayStandIn | DTypeStandIn):
            self.stack[-1].set_state(state)
        elif not isinstance(self.stack[-1], dict):  # an OrderedDict may carry attributes, which mean nothing here
            raise ValueError("it sets the state of something that has none")


def _push(produce: Callable[[_Machine], Any]) -> Callable[[_Machine], None]:
    def operation(machine: _Machine) -> None:
        value = produce(machine)  # first, because it may switch stacks
        machine.stack.append(value)

    return operation


_OPERATIONS: dict[bytes, Callable[[_Machine], object]] = {
    pickle.PROTO: lambda m: m.take(1),
    pickle.FRAME: lambda m: m.take(8),
    pickle.MARK: _Machine.mark,
    pickle.POP: lambda m: m.pop(1),
    pickle.POP_MARK: _Machine.pop_marked,
    pickle.MEMOIZE: lambda m: m.put(m.memo_size),
    pickle.BINPUT: lambda m: m.put(m.unsigned(1)),
    pickle.LONG_BINPUT: lambda m: m.put(m.unsigned(4)),
    pickle.BINGET: _push(lambda m: m.get(m.unsigned(1))),
    pickle.LONG_BINGET: _push(lambda m: m.get(m.unsigned(4))),
    pickle.NONE: _push(lambda m: None),
    pickle.NEWTRUE: _push(lambda m: True),
    pickle.NEWFALSE: _push(lambda m: False),
    pickle.BININT1: _push(lambda m: m.unsigned(1)),
    pickle.BININT2: _push(lambda m: m.unsigned(2)),
    pickle.BININT: _push(lambda m: m.signed(4)),
    pickle.LONG1: _push(lambda m: m.signed(m.unsigned(1))),
    pickle.LONG4: _push(lambda m: m.signed(m.unsigned(4))),
    pickle.BINFLOAT: _push(lambda m: struct.unpack(">d", m.take(8))[0]),
    pickle.SHORT_BINUNICODE: _push(lambda m: m.payload(1, text=True)),
    pickle.BINUNICODE: _push(lambda m: m.payload(4, text=True)),
    pickle.BINUNICODE8: _push(lambda m: m.payload(8, text=True)),
    pickle.SHORT_BINBYTES: _push(lambda m: m.payload(1, text=False)),
    pickle.BINBYTES: _push(lambda m: m.payload(4, text=False)),
    pickle.BINBYTES8: _push(lambda m: m.payload(8, text=False)),
    pickle.BYTEARRAY8: _push(lambda m: m.payload(8, text=False)),
    pickle.EMPTY_TUPLE: _push(lambda m: ()),
    pickle.TUPLE1: _push(lambda m: tuple(m.pop(1))),
    pickle.TUPLE2: _push(lambda m: tuple(m.pop(2))),
    pickle.TUPLE3: _push(lambda m: tuple(m.pop(3))),
    pickle.TUPLE: _push(lambda m: tuple(m.pop_marked())),
    pickle.EMPTY_LIST: _push(_Machine.new_list),
    pickle.APPEND: lambda m: m.append(m.pop(1)),
    pickle.APPENDS: lambda m: m.append(m.pop_marked()),
    pickle.EMPTY_DICT: _push(lambda m: {}),
    pickle.SETITEM: lambda m: m.set_items(m.pop(2)),
    pickle.SETITEMS: lambda m: m.set_items(m.pop_marked()),
    pickle.EMPTY_SET: _push(lambda m: set()),
    pickle.ADDITEMS: lambda m: m.add_members(m.pop_marked()),
    pickle.FROZENSET: _push(lambda m: set(map(checked_key, m.pop_marked()))),
    pickle.GLOBAL: _push(lambda m: m.find_global(m.line(), m.line())),
    pickle.STACK_GLOBAL: _push(lambda m: m.find_global(*m.pop(2))),
    pickle.REDUCE: _push(_Machine.reduce),
    pickle.BUILD: _Machine.build,
}
