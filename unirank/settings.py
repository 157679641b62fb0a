"""Typed settings: frozen dataclasses that validate their values and parse them from strings."""

import dataclasses
import functools
import math
import types
import typing
from typing import Any, Literal

from unirank.errors import UniRankError

SettingValue = bool | int | float | str | None

_BOOLEAN_STRINGS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def setting[T](
    default: T, about: str, *, low: float | None = None, high: float | None = None, legacy: object = dataclasses.MISSING
) -> T:
    """Declare a setting.

    Args:
        default: Its value unless the user, a search or a preset gives one.
        about: Its help text.
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        legacy: For a setting that is added after a release, the value that reproduces the earlier behaviour.
            Stored studies, checkpoints and weights that lack the setting take this value.
    """
    metadata: dict[str, object] = {"about": about, "low": low, "high": high}
    return dataclasses.field(
        default=default, metadata=metadata if legacy is dataclasses.MISSING else metadata | {"legacy": legacy}
    )


def normalize_setting_name(name: str) -> str:
    """Return the user-supplied `name` in lower snake case, without surrounding whitespace."""
    return name.strip().lower().replace("-", "_")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base class of settings. A field is an `int`, `float`, `bool` or string `Literal`, optionally with None.

    Construction parses every value and calls `check`, so it raises `UniRankError` for invalid settings.
    """

    def __post_init__(self) -> None:
        for name in self.get_names():
            object.__setattr__(self, name, self.parse_value(name, getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Raise `UniRankError` for an invalid combination of individually valid values."""

    def unused(self) -> dict[str, str]:
        """Return the settings that have no effect under the other settings' values, each with the reason."""
        return {}

    def get_effective_values(self) -> dict[str, SettingValue]:
        """Return the value of each setting that is not in `unused()`."""
        return {name: getattr(self, name) for name in self.get_names() if name not in self.unused()}

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the names of all settings, in declaration order."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def get_legacy_values(cls) -> dict[str, SettingValue]:
        """Return the `legacy` value of each setting that declares one."""
        return {field.name: field.metadata["legacy"] for field in dataclasses.fields(cls) if "legacy" in field.metadata}

    @classmethod
    @functools.cache
    def _get_type_hints(cls) -> dict[str, Any]:
        return typing.get_type_hints(cls)

    @classmethod
    def get_help_text(cls, name: str) -> str:
        """Return the help text of the setting `name`, followed by its choices if it is a `Literal`."""
        value_type, help_text = cls._get_type_hints()[name], cls.__dataclass_fields__[name].metadata.get("about", "")
        return (
            f"{help_text}: {', '.join(typing.get_args(value_type))}"
            if typing.get_origin(value_type) is Literal
            else help_text
        )

    @classmethod
    def parse_value(cls, name: str, value: object) -> SettingValue:
        """Convert `value`, which may be a string, to the type of the setting `name`.

        For an optional setting, "none" and "auto" give None.

        Raises:
            UniRankError: `value` has the wrong type, is not one of the choices, or is out of bounds.
        """
        value_type, text = cls._get_type_hints()[name], str(value).strip().lower()
        if typing.get_origin(value_type) in (typing.Union, types.UnionType):
            if text in ("none", "auto"):
                return None
            value_type = typing.get_args(value_type)[0]
        if value_type is bool or typing.get_origin(value_type) is Literal:
            choices = (
                _BOOLEAN_STRINGS if value_type is bool else {choice: choice for choice in typing.get_args(value_type)}
            )
            if isinstance(value, bool) and text not in choices:  # YAML reads a bare on or off as a boolean
                text = "on" if value else "off"
            if text not in choices:
                expected = "true or false" if value_type is bool else f"one of {', '.join(choices)}"
                raise UniRankError(f"Setting '{name}' must be {expected}, not '{value}'.")
            return choices[text]
        return _parse_number(cls.__dataclass_fields__[name], value_type, text)


def _parse_number(field: dataclasses.Field[Any], value_type: type, text: str) -> int | float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (value_type is int and not number.is_integer()):
        expected = "an integer" if value_type is int else "a number"
        raise UniRankError(f"Setting '{field.name}' must be {expected}, not '{text}'.")
    low, high = field.metadata.get("low"), field.metadata.get("high")
    if low is not None and number < low:
        raise UniRankError(f"Setting '{field.name}' must be at least {low}, not {text}.")
    if high is not None and number > high:
        raise UniRankError(f"Setting '{field.name}' must be at most {high}, not {text}.")
    return int(number) if value_type is int else number
