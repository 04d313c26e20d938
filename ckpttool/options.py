"""Validation of options, for families, optimizers, layers and training data alike.

A *parser* takes a value in any accepted form (a Python value, a stored one, or text from the command line) and returns
it as a plain value. Otherwise it raises a `ValueError` whose message says what is allowed, such as "true or false".
`validate` runs a parser and turns that error into the `InputError` that users see. Call it directly for a function's
arguments. `Options` calls it for a family's options, and `Validated` for the fields of a dataclass.
"""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar, cast, overload

import numpy as np

from ckpttool.errors import InputError, suggest

__all__ = ["boolean", "choice", "integer", "number"]

T = TypeVar("T")
Parser: TypeAlias = Callable[[Any], T]

_TRUE_WORDS = ("true", "y", "yes", "on", "1")
_FALSE_WORDS = ("false", "n", "no", "off", "0")


def validate(name: str, given: Any, parse: Parser[T]) -> T:
    """Return `parse(given)`, or raise an `InputError` with the option's name, its value and what is allowed."""
    try:
        return parse(given)
    except ValueError as error:
        raise InputError(f"{name} is {given!r}, but must be {error}.") from error


def boolean(given: Any) -> bool:
    """Parse a yes-or-no value. Unlike the other parsers, this is passed without a call: `Option(False, boolean)`.

    Args:
        given: A bool, or in any case one of true, y, yes, on, 1, false, n, no, off and 0.

    Returns:
        The value as a bool.

    Raises:
        ValueError: If it is anything else.
    """
    if (word := str(given).lower()) not in _TRUE_WORDS + _FALSE_WORDS:
        raise ValueError("true or false")
    return word in _TRUE_WORDS


def number(low: float, high: float = math.inf) -> Parser[float]:
    """Make a parser for finite numbers in a range.

    Args:
        low: The smallest value allowed.
        high: The largest value allowed.

    Returns:
        A function that turns a number, or text such as "5e-5", into a float, or raises a `ValueError`.
    """
    return number_where(f"a number {_describe_range(low, high)}", lambda value: low <= value <= high)


def integer(low: int, high: float = math.inf) -> Parser[int]:
    """Make a parser for whole numbers in a range.

    Args:
        low: The smallest value allowed.
        high: The largest value allowed.

    Returns:
        A function that turns a whole number, or text such as "1e4", into an int, or raises a `ValueError`.
    """
    allowed = f"a whole number {_describe_range(low, high)}"
    parse = number_where(allowed, lambda value: low <= value <= high and value.is_integer())
    return lambda given: int(parse(given))


def choice(*words: str) -> Parser[str]:
    """Make a parser for one word out of several, typed in any case.

    Args:
        *words: The words allowed, in lower case.

    Returns:
        A function that returns the word in lower case, or raises a `ValueError`.
    """
    parse = exact_choice(words)
    return lambda given: parse(str(given).lower())


def exact_choice(words: Collection[str]) -> Parser[str]:
    """Make a parser like `choice` that accepts the words only as they are written here."""

    def parse(given: Any) -> str:
        if isinstance(given, str) and given in words:
            return given
        nearest = difflib.get_close_matches(str(given), words, n=1)
        raise ValueError(f"one of {', '.join(words)}" + (f" (did you mean {nearest[0]}?)" if nearest else ""))

    return parse


def number_where(allowed: str, accepts: Callable[[float], bool]) -> Parser[float]:
    """Make a parser for the finite numbers that pass the test `accepts`. `allowed` describes them to the user."""

    def parse(given: Any) -> float:
        try:
            value = float(given)
        except (ValueError, TypeError, OverflowError):
            raise ValueError(allowed) from None
        if not (math.isfinite(value) and accepts(value)):
            raise ValueError(allowed)
        return value

    return parse


positive = number_where("a number above 0", lambda value: value > 0)


def strict(kind: type[T], parse: Parser[T]) -> Parser[T]:
    """Restrict a parser to values of the type `kind`, which is bool, int or float, or of its NumPy equivalents.

    This is for arguments that only Python code passes. There, "3" or True in place of a size is a mistake.
    """
    types = (bool, np.bool_) if kind is bool else Integral if kind is int else Real

    def parse_strictly(given: Any) -> T:
        if not isinstance(given, types) or (isinstance(given, bool) and kind is not bool):
            raise ValueError(f"of the type {kind.__name__}")
        return parse(given)

    return parse_strictly


def _describe_range(low: float, high: float) -> str:
    return f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"


@dataclass(frozen=True)
class Validated:
    """A frozen dataclass that validates each field declared as `Annotated[type, parser]`."""

    def __post_init__(self) -> None:
        for name, parse in self.parsers().items():
            object.__setattr__(self, name, validate(name, getattr(self, name), parse))

    @classmethod
    def parsers(cls) -> dict[str, Parser[Any]]:
        """Return each field's parser. A field that declares none accepts any value."""
        return {field.name: getattr(field.type, "__metadata__", [_unchanged])[0] for field in fields(cls)}


def _unchanged(given: T) -> T:
    return given


class Option(Generic[T]):
    """One option of a family, declared as a class attribute of a `TrainingOptions` subclass.

    On an instance, the attribute gives the option's value:

        class MyOptions(TrainingOptions):
            width = Option(64, integer(1), fixed=True)

    Args:
        default: The value when none is stored or given. It may be a function, which gets the options object and can
            read the options declared above this one.
        parse: A parser from `ckpttool.options`, or any function that returns a plain value or raises a `ValueError`
            that says what is allowed. If `default` is None, None is allowed too, and is not passed to the parser.
        fixed: Whether the option can be set only when the model is created.
        shapes: The name of a part whose shapes depend on the option. While that part exists, the option can be changed
            only together with `--reinit PART`.
        stored: Whether a new model always stores the option. If false, it is stored only once a user sets it, as the
            options that ckpt adds to DeepFaceLab's are.
    """

    def __init__(
        self,
        default: T | Callable[[Any], T],
        parse: Parser[T],
        *,
        fixed: bool = False,
        shapes: str | None = None,
        stored: bool = True,
    ) -> None:
        self.default = default
        self.parse = parse
        self.fixed = fixed
        self.shapes = shapes
        self.stored = stored

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, options: None, owner: type) -> Self: ...
    @overload
    def __get__(self, options: "Options", owner: type) -> T: ...
    def __get__(self, options: "Options | None", owner: type) -> Any:
        return self if options is None else options.values[self.name]

    def read(self, given: Any) -> T:
        """Return the validated value of a stored or typed one, or raise an `InputError`."""
        given = given.item() if isinstance(given, np.generic) else given
        if given is None and self.default is None:
            return cast(T, None)
        return validate(self.name, given, self.parse)


class Options:
    """The validated values of a family's options. A subclass declares each one as an `Option` attribute.

    Args:
        given: Values by name, usually those stored with a model. Missing options take their defaults, and undeclared
            keys are ignored.

    Raises:
        InputError: If a value is not allowed, or the values conflict.
    """

    growable: ClassVar[tuple[str, ...]] = ()
    """The fixed options that `ckpt grow` can raise."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        for name, option in self.declared().items():
            if name in given:
                self.values[name] = option.read(given[name])
            else:
                self.values[name] = option.default(self) if callable(option.default) else option.default
        self.check()

    def check(self) -> None:
        """Raise an `InputError` if the values conflict. Subclasses override this."""

    def to_store(self) -> dict[str, Any]:
        """Return the values that a new model stores."""
        return {name: self.values[name] for name, option in self.declared().items() if option.stored}

    @classmethod
    def declared(cls) -> dict[str, Option[Any]]:
        """Return the options by name, in the order of their declaration, with inherited ones last."""
        declared: dict[str, Option[Any]] = {}
        for base in cls.__mro__:
            declared |= {k: v for k, v in vars(base).items() if isinstance(v, Option) and k not in declared}
        return declared

    @classmethod
    def declare(cls, name: str, option: Option[Any]) -> None:
        """Add an option to a class that is already defined."""
        option.name = name
        setattr(cls, name, option)

    @classmethod
    def read_changes(cls, changes: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Validate the options that a user wants to set, and add the changes that they imply.

        Args:
            changes: The new values by name. None or "" unsets an option that was declared with `stored=False`.
            stored: The options that the model has so far.

        Returns:
            The changes to pass to `apply_changes`, with None for each option to unset.

        Raises:
            InputError: If a name is not declared, or a value is not allowed.
        """
        declared, values = cls.declared(), {}
        for name, given in changes.items():
            if name not in declared:
                raise InputError(f"There is no option {name!r}.", remedy=suggest(name, declared))
            is_unset = not declared[name].stored and (given is None or (isinstance(given, str) and not given))
            values[name] = None if is_unset else declared[name].read(given)
        return cls.reconcile(values, stored)

    @classmethod
    def reconcile(cls, changes: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return `changes` together with the changes that they imply. Subclasses with linked options override this."""
        return changes


def apply_changes(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored` updated with the result of `Options.read_changes`. A change to None removes the key."""
    return {key: value for key, value in {**stored, **changes}.items() if changes.get(key, True) is not None}
