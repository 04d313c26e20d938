"""A restricted pickle interpreter. It builds only plain data, and leaves the contents of arrays in the file."""

import pickle
import struct
from collections.abc import Callable, Collection
from typing import Any, BinaryIO

from ckpttool import limits
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import KeyCheck, Quota, require_depth, require_integer
from ckpttool.formats.pickles.rows import BulkReader, Memo, TableStandIn
from ckpttool.formats.pickles.stand_ins import ArrayStandIn, DTypeStandIn, LongBytes, LongText, decode_text, stand_ins
from ckpttool.formats.source import Source

_INLINE_BYTES = 1024  # longer strings and bytes stay in the file until they are needed
_NAME_BYTES = 256  # the most that is read of a global's module or name


class Budget:
    """The quotas of time and memory that all pickles in one file share.

    `times` multiplies the quotas of steps and text, which do not grow with the size of a pickle.
    """

    def __init__(self, times: int = 1) -> None:
        self.steps = Quota(times * limits.PICKLE_STEPS, "steps to read")
        self.text = Quota(times * limits.PICKLE_TEXT_BYTES, "bytes of text")
        self.key = KeyCheck()
        # A pickle stores a shared value only once, so a few nested shared lists could expand to billions of values.
        self.values = Quota(limits.PICKLE_FREE_VALUES, "values once its shared ones are unfolded")
        self.nbytes = Quota(limits.PICKLE_FREE_BYTES, "bytes once its shared values are unfolded")

    def credit(self, nbytes: int) -> None:
        """Raise the quotas for expanding shared values, after a pickle of `nbytes` has been read."""
        self.values.limit = limits.PICKLE_FREE_VALUES + self.steps.spent
        self.nbytes.limit += limits.PICKLE_EXPANSION * nbytes


class Machine:
    """The state of reading one pickle from `stream`. `operations` says what each opcode does to it.

    As in Python's own unpickler, MARK starts a new `stack` and sets the previous one aside in `outer_stacks`. The
    arguments `tables` and `integer_enums` are those of `read_pickle`.
    """

    def __init__(
        self,
        source: Source,
        stream: BinaryIO,
        end: int,
        budget: Budget,
        tables: Collection[str],
        integer_enums: Collection[str],
    ) -> None:
        self.source = source
        self.stream = stream
        self.end = min(end, source.size)
        self.budget = budget
        self.tables = tables
        self.globals = stand_ins(budget.key) | dict.fromkeys(integer_enums, int)
        self.operations = _OPERATIONS
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo = Memo()
        self.bulk = BulkReader(stream, self.memo, budget.steps)

    def run(self) -> Any:
        """Execute opcodes up to STOP, and return the result, which still holds stand-ins."""
        read, step, operations = self.stream.read, self.budget.steps.spend, self.operations
        while (opcode := read(1)) != pickle.STOP:
            if opcode not in operations:
                raise self.unexpected_opcode(opcode)
            step()
            operations[opcode](self)
        if self.stream.tell() > self.end:
            raise EOFError
        return self.stack.pop()

    def unexpected_opcode(self, opcode: bytes) -> Exception:
        """Return the error for a byte that is not a supported opcode."""
        if not opcode:
            return EOFError()
        if opcode == b"\0":
            cause = f"zeros stand in place of data at byte {self.stream.tell() - 1:,}, as after a power cut"
            return DamageError(self.source.path, DamageCode.ZERO_FILLED, cause)
        return ValueError(f"opcode 0x{opcode.hex()} does not describe plain data")

    def read_exactly(self, count: int) -> bytes:
        data = self.stream.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.read_exactly(width), "little")

    def signed(self, width: int) -> int:
        require_integer(width)
        self.budget.text.spend(width)
        return int.from_bytes(self.read_exactly(width), "little", signed=True)

    def read_string(self, width: int, *, text: bool) -> Any:
        """Read text or bytes that follow a length of `width` bytes. If they are long, skip them and return a span."""
        length = self.unsigned(width)
        if length <= _INLINE_BYTES:
            self.budget.text.spend(length)
            return decode_text(self.read_exactly(length)) if text else self.read_exactly(length)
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
        require_depth(len(self.outer_stacks) // 2)  # halved, because arrays use marks of their own
        self.outer_stacks.append(self.stack)
        self.stack = []

    def pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer_stacks.pop()
        return items

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def put(self, index: int) -> None:
        self.memo.put(index, self.stack[-1])

    def get(self, opcode: bytes, width: int) -> Any:
        """Return a memo entry. If it is a table's row, also consume any immediate repetitions, as one `Run`."""
        argument = self.read_exactly(width)
        value = self.memo.get(int.from_bytes(argument, "little"))
        return self.bulk.repetitions(value, opcode + argument) if type(value) is list and self.is_at_row() else value

    def new_list(self) -> Any:
        """Start a list: a `TableStandIn` after a table's key, a whole `Run` of rows in a table, or else a plain one."""
        if self.stack and isinstance(self.stack[-1], str) and self.stack[-1] in self.tables:
            return TableStandIn()
        return (self.is_at_row() and self.bulk.run()) or []

    def is_at_row(self) -> bool:
        """Return whether the next value would be a row of a table."""
        return bool(self.outer_stacks and self.outer_stacks[-1]) and type(self.outer_stacks[-1][-1]) is TableStandIn

    def append(self, items: list[Any]) -> None:
        list.extend(self.stack[-1], items)

    def set_items(self, items: list[Any]) -> None:
        dict.update(self.stack[-1], zip(map(self.budget.key, items[::2]), items[1::2], strict=True))

    def add_members(self, items: list[Any]) -> None:
        set.update(self.stack[-1], map(self.budget.key, items))

    def find_global(self, module: str, name: str) -> Any:
        """Return the stand-in for a global, or raise `DamageError` if it has none."""
        dotted = ".".join((module, name))
        if dotted.startswith("torch."):
            cause = f"this pickle names {dotted}, but PyTorch's torch.save did not write it, so ckpt cannot read it"
            raise DamageError(
                self.source.path, DamageCode.NOT_A_CHECKPOINT, cause, "If you trust it, save it again with torch.save."
            )
        if dotted not in self.globals:
            cause = f"the pickle names {dotted}, which is code and not data; ckpt ran none of it"
            raise DamageError(
                self.source.path, DamageCode.UNSAFE_PICKLE, cause, "Do not open this file in DeepFaceLab."
            )
        return self.globals[dotted]

    def reduce(self) -> Any:
        """Call a stand-in with the arguments on the stack."""
        # The only callables that ever reach the stack are those of `find_global`.
        stand_in, arguments = self.pop(2)
        self.budget.steps.spend(len(arguments) // 8)
        for argument in arguments:  # charge for each, as a shared argument can be copied any number of times
            if isinstance(argument, str | bytes):
                self.budget.text.spend(len(argument))
            elif isinstance(argument, list | tuple | dict | set):
                self.budget.steps.spend(len(argument) // 2)
        return stand_in(*arguments)

    def build(self) -> None:
        """Set the state of an array or a dtype."""
        state = self.stack.pop()
        if isinstance(self.stack[-1], ArrayStandIn | DTypeStandIn):
            self.stack[-1].set_state(state)
        elif not isinstance(self.stack[-1], dict):  # an OrderedDict may carry attributes, which mean nothing here
            raise ValueError("it sets the state of something that has none")


def push(produce: Callable[[Any], Any]) -> Callable[[Machine], None]:
    """Return an operation that pushes the result of `produce`."""

    def operation(machine: Machine) -> None:
        value = produce(machine)  # before `machine.stack` is looked up, because it may replace the stack
        machine.stack.append(value)

    return operation


_OPERATIONS: dict[bytes, Callable[[Machine], object]] = {
    pickle.PROTO: lambda m: m.read_exactly(1),
    pickle.FRAME: lambda m: m.read_exactly(8),
    pickle.MARK: Machine.mark,
    pickle.POP: lambda m: m.pop(1),
    pickle.POP_MARK: Machine.pop_marked,
    pickle.MEMOIZE: lambda m: m.put(m.memo.size),
    pickle.BINPUT: lambda m: m.put(m.unsigned(1)),
    pickle.LONG_BINPUT: lambda m: m.put(m.unsigned(4)),
    pickle.BINGET: push(lambda m: m.get(pickle.BINGET, 1)),
    pickle.LONG_BINGET: push(lambda m: m.get(pickle.LONG_BINGET, 4)),
    pickle.NONE: push(lambda m: None),
    pickle.NEWTRUE: push(lambda m: True),
    pickle.NEWFALSE: push(lambda m: False),
    pickle.BININT1: push(lambda m: m.unsigned(1)),
    pickle.BININT2: push(lambda m: m.unsigned(2)),
    pickle.BININT: push(lambda m: m.signed(4)),
    pickle.LONG1: push(lambda m: m.signed(m.unsigned(1))),
    pickle.LONG4: push(lambda m: m.signed(m.unsigned(4))),
    pickle.BINFLOAT: push(lambda m: struct.unpack(">d", m.read_exactly(8))[0]),
    pickle.SHORT_BINUNICODE: push(lambda m: m.read_string(1, text=True)),
    pickle.BINUNICODE: push(lambda m: m.read_string(4, text=True)),
    pickle.BINUNICODE8: push(lambda m: m.read_string(8, text=True)),
    pickle.SHORT_BINBYTES: push(lambda m: m.read_string(1, text=False)),
    pickle.BINBYTES: push(lambda m: m.read_string(4, text=False)),
    pickle.BINBYTES8: push(lambda m: m.read_string(8, text=False)),
    pickle.BYTEARRAY8: push(lambda m: m.read_string(8, text=False)),
    pickle.EMPTY_TUPLE: push(lambda m: ()),
    pickle.TUPLE1: push(lambda m: tuple(m.pop(1))),
    pickle.TUPLE2: push(lambda m: tuple(m.pop(2))),
    pickle.TUPLE3: push(lambda m: tuple(m.pop(3))),
    pickle.TUPLE: push(lambda m: tuple(m.pop_marked())),
    pickle.EMPTY_LIST: push(Machine.new_list),
    pickle.APPEND: lambda m: m.append(m.pop(1)),
    pickle.APPENDS: lambda m: m.append(m.pop_marked()),
    pickle.EMPTY_DICT: push(lambda m: {}),
    pickle.SETITEM: lambda m: m.set_items(m.pop(2)),
    pickle.SETITEMS: lambda m: m.set_items(m.pop_marked()),
    pickle.EMPTY_SET: push(lambda m: set()),
    pickle.ADDITEMS: lambda m: m.add_members(m.pop_marked()),
    pickle.FROZENSET: push(lambda m: set(map(m.budget.key, m.pop_marked()))),
    pickle.GLOBAL: push(lambda m: m.find_global(m.line(), m.line())),
    pickle.STACK_GLOBAL: push(lambda m: m.find_global(*m.pop(2))),
    pickle.REDUCE: push(lambda m: m.reduce()),
    pickle.BUILD: lambda m: m.build(),
}
