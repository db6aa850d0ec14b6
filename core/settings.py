"""The base of every group of settings: frozen, validated and strict about names."""

import contextlib
import contextvars
import dataclasses
import reprlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import pydantic

from oribi.errors import OribiError, suggestion

ReadWatcher = Callable[[type["Settings"], str, Any], None]
_read_watcher = contextvars.ContextVar[ReadWatcher | None]("read_watcher", default=None)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def _read_count(value: Any) -> Any:
    """Lets a count be written as 1e6, and refuses true for 1."""
    if isinstance(value, bool):
        raise ValueError("Input should be a whole number")
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_read_count)]
PositiveCount = Annotated[int, pydantic.Field(ge=1, lt=2**62), pydantic.BeforeValidator(_read_count)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclasses.dataclass(frozen=True)
class DefaultAtMost:
    """Marks a setting whose default or preset value is lowered to another setting's, so that the two never clash."""

    limit: str


class Settings(pydantic.BaseModel):
    """Each annotated attribute is a setting, and the string below it is its help text."""

    model_config: ClassVar = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def __init__(self, **settings: Any) -> None:
        for name in settings:
            if name not in type(self).model_fields:
                raise OribiError(f"{self._title()} has no setting {name!r}.{self._hint(name)}")
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise OribiError(_explain(self._title(), error, settings)) from None

    if not TYPE_CHECKING:  # A type checker would take it to mean that every attribute exists.

        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            if watcher := _read_watcher.get():
                watcher(type(self), name, value)
            return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise OribiError(f"Settings are frozen. Use .replace({name}=...) for a changed copy.")

    def __repr_args__(self) -> Any:
        # Defaults are left out because a preset may still replace them.
        return given_values(self).items()

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed.

        Args:
            **changes: the new values, by name. They are validated as in the constructor.
        """
        return type(self)(**given_values(self) | changes)

    @classmethod
    def _title(cls) -> str:
        """What messages call this group."""
        return cls.__name__

    @classmethod
    def _hint(cls, name: str) -> str:
        """Advice for someone who gave `name`, which is no setting of this group."""
        return suggestion(name, cls.model_fields) or f" It has: {', '.join(cls.model_fields)}."


Group = TypeVar("Group", bound=Settings)


@contextlib.contextmanager
def watching_reads(watcher: ReadWatcher) -> Iterator[None]:
    """Calls `watcher` with the class, the name and the value whenever this thread reads an attribute of settings."""
    token = _read_watcher.set(watcher)
    try:
        yield
    finally:
        _read_watcher.reset(token)


def given_values(settings: Settings) -> dict[str, Any]:
    """The settings that were passed to the constructor, without those that were left at their defaults."""
    return {name: value for name, value in settings if name in settings.model_fields_set}


def fill_in(settings: Group, fallback: dict[str, Any]) -> Group:
    """A copy in which the settings that were left out come from `fallback`, where it has them."""
    kind, given = type(settings), given_values(settings)
    values = {name: value for name, value in fallback.items() if name in kind.model_fields} | given
    filled = kind(**values)
    for name, field in kind.model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, DefaultAtMost) and name not in given and getattr(filled, name) is not None:
                filled = filled.replace(**{name: min(getattr(filled, name), getattr(filled, mark.limit))})
    return filled


def _explain(title: str, error: pydantic.ValidationError, given: dict[str, Any]) -> str:
    reasons: dict[str, str] = {}
    for fault in error.errors():
        name = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if name in given:
            reason = f"{name}={_SHORT.repr(given[name])} is not valid: {reason}"
        elif name:
            reason = f"{name}: {reason}"
        reasons.setdefault(name, reason)  # A union reports once for each member, and the first says enough.
    return f"{title}: {'; '.join(reasons.values())}."
