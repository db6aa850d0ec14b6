"""The base of every group of settings: frozen, validated and strict about names."""

import contextlib
from typing import Annotated, Any, ClassVar, Self

import pydantic

from oribi.errors import OribiError, suggestion


def _read_count(value: Any) -> Any:
    """Lets a count be written as 1e6, and refuses true for 1."""
    if isinstance(value, bool):
        raise ValueError("Input should be a whole number")
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_read_count)]
PositiveCount = Annotated[int, pydantic.Field(ge=1), pydantic.BeforeValidator(_read_count)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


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
        kind = type(self)
        for name in settings:
            if name not in kind.model_fields:
                raise OribiError(f"{kind._title()} has no setting {name!r}.{kind._hint(name)}")
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise OribiError(_explain(kind._title(), error, settings)) from None

    def __setattr__(self, name: str, value: Any) -> None:
        raise OribiError(f"Settings are frozen. Use .replace({name}=...) for a changed copy.")

    def __repr_args__(self) -> Any:
        # Defaults are left out because a preset may still replace them.
        return self._given().items()

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return type(self)(**self._given() | changes)

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}

    def _over(self, preset: dict[str, Any]) -> Self:
        """A copy in which settings that were left out come from `preset`."""
        known = {name: value for name, value in preset.items() if name in type(self).model_fields}
        return type(self)(**known | self._given())

    @classmethod
    def _title(cls) -> str:
        return cls.__name__

    @classmethod
    def _hint(cls, name: str) -> str:
        return suggestion(name, cls.model_fields) or f" It has: {', '.join(cls.model_fields)}."


def _explain(title: str, error: pydantic.ValidationError, given: dict[str, Any]) -> str:
    reasons: dict[str, str] = {}  # A union reports once for each member; the first is the telling one.
    for fault in error.errors():
        name = str(fault["loc"][0]) if fault["loc"] else ""
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        subject = f"{name}={given[name]!r} is not valid: " if name in given else f"{name}: " if name else ""
        reasons.setdefault(name, subject + reason)
    return f"{title}: {'; '.join(reasons.values())}."
