"""The schema of a log config: the YAML file or mapping that describes a custom log. See docs/own-logs.md."""

import codecs
import datetime
import re
import zoneinfo
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from unirank.data.schema import MAX_TASKS
from unirank.datasets.readers.conversion import FALSE_STRINGS, TRUE_STRINGS
from unirank.datasets.readers.time_formats import validate_time_format
from unirank.display import parse_duration
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.storage import Location
from unirank.yaml_loader import UniqueKeyLoader

MAX_SLOTS = 500  # summed over all fields; a list field takes `keep` slots
_MAX_CONFIG_BYTES = 2**20
_SEPARATOR_ALIASES = {"\\t": "\t", "tab": "\t", "space": " "}


def _ensure_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _format_date(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _normalize_key(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def _normalize_separator(separator: str) -> str:
    if not separator or re.search(r'["\r\n]', separator):
        raise ValueError("it must have at least one character, and no quote or line break")
    return _SEPARATOR_ALIASES.get(separator.lower(), separator)


def _normalize_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"'{encoding}' is not an encoding name such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(encoding).name


_Separator = Annotated[str, AfterValidator(_normalize_separator)]
_Encoding = Annotated[str, AfterValidator(_normalize_encoding)]
_StringList = Annotated[list[str], BeforeValidator(_ensure_list)]


class _ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        """Normalize key names and reject unknown keys. A non-mapping value is shorthand for the first key."""
        if not isinstance(data, Mapping):
            return {next(iter(cls.model_fields)): data}
        normalized = {_normalize_key(key): value for key, value in data.items()}
        for key in normalized:
            if key not in cls.model_fields:
                raise build_unknown_name_error("key", key, cls.model_fields)
        return normalized


class Condition(_ConfigModel):
    """A predicate on one column. Without a comparison, the column itself must be boolean."""

    column: str
    equals: Annotated[list[bool | int | float | str], BeforeValidator(_ensure_list)] = []
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


class LabelConfig(Condition):
    """An entry of `labels`: the condition for a positive, and the label's options. Durations are in seconds."""

    within: Annotated[float, BeforeValidator(lambda text: parse_duration(str(text), "`within`"))] | None = None
    known_after: Annotated[float, BeforeValidator(lambda text: parse_duration(str(text), "`known_after`"))] | None = (
        None
    )
    given: Condition | None = None
    weight: float = Field(default=1.0, ge=0)
    production_score: str | None = None


class FieldConfig(_ConfigModel):
    """An entry of `context_fields`, `user_fields` or `item_fields`."""

    column: str
    type: Literal["category", "number", "list"] | None = None
    separator: str | None = Field(default=None, min_length=1)
    keep: int = Field(default=8, ge=2, le=100)
    trusted: bool = False


class TableConfig(_ConfigModel):
    """A side table: its paths or in-memory tables, its join key, and the format of its text files."""

    files: Annotated[list[Any], BeforeValidator(_ensure_list)] = Field(min_length=1)
    key: str | None = None
    columns: _StringList = []
    separator: _Separator | None = None
    encoding: _Encoding | None = None


class ImpressionConfig(_ConfigModel):
    """The mapping form of `expand_impressions`, for a layout that the first rows do not determine."""

    labels: Literal["items", "flags", "suffix", "row"] | None = None
    separator: _Separator | None = None


_FieldList = Annotated[list[FieldConfig], BeforeValidator(_ensure_list)]
_DateString = Annotated[str, BeforeValidator(_format_date)]


class LogConfig(_ConfigModel):
    """The top-level keys of a log config."""

    events: Annotated[list[Any], BeforeValidator(_ensure_list)] = Field(min_length=1)
    user: str | None = None
    item: str
    time: str | None = None
    labels: dict[str, LabelConfig] = {}
    samples: Condition | None = None
    weight: str | None = None
    production_score: str | None = None
    negatives: int | None = Field(default=None, ge=0, le=100)
    context_fields: _FieldList = []
    user_fields: _FieldList | None = None
    item_fields: _FieldList | None = None
    user_table: TableConfig | None = None
    item_table: TableConfig | None = None
    calendar: bool = True
    split: Literal["time", "per_user"] = "time"
    split_dates: tuple[_DateString, _DateString] | None = None
    min_user_events: int = Field(default=0, ge=0)
    min_count: int | None = Field(default=None, ge=1)
    max_vocabulary: int | None = Field(default=None, ge=1)
    time_format: Annotated[str, AfterValidator(validate_time_format)] | None = None
    time_zone: str = "UTC"
    decimal: Literal[".", ","] | None = None
    encoding: _Encoding = "utf-8"
    columns: _StringList = []
    separator: _Separator | None = None
    null_values: _StringList = []
    expand_impressions: ImpressionConfig | Literal[False] | None = None  # False: list-like text is an item id
    name: str | None = None

    @field_validator("labels", mode="before")
    @classmethod
    def _normalize_labels(cls, data: Any) -> Any:
        """Expand a list of columns into a mapping by label name, and validate the names and their count."""
        labels = data if isinstance(data, Mapping) else {str(column): column for column in _ensure_list(data)}
        if len(labels) > MAX_TASKS:
            raise UniRankError(f"A log can have up to {MAX_TASKS} labels, not {len(labels)}.")
        for name in labels:
            if not re.fullmatch(r"\w[\w -]{0,59}", str(name)):
                raise UniRankError(f"Invalid label name '{name}': use up to 60 letters, digits, spaces, '_' and '-'.")
        return {str(name): name if label is None else label for name, label in labels.items()}

    @field_validator("time_zone")
    @classmethod
    def _normalize_time_zone(cls, zone: str) -> str:
        zones = {} if zone == "UTC" else {name.lower(): name for name in zoneinfo.available_timezones()}
        if zones and zone.lower() not in zones:
            raise ValueError(f"'{zone}' is not a time zone name such as UTC or Europe/Berlin")
        return zones.get(zone.lower(), zone)

    @field_validator("expand_impressions", mode="plain")
    @classmethod
    def _parse_impression_config(cls, data: Any) -> ImpressionConfig | Literal[False] | None:
        """Accept a boolean, a mapping, or the value of the mapping's `labels`."""
        if data is None:
            return None
        if str(data).lower() in FALSE_STRINGS:
            return False
        return ImpressionConfig.model_validate({} if str(data).lower() in TRUE_STRINGS else data)


def parse_log_config(source: Location | Mapping[str, Any]) -> LogConfig:
    """Return the validated log config in `source`, a YAML file or a mapping.

    Raises:
        UniRankError: The file is unreadable or invalid YAML, or a key is unknown, missing or has an invalid value.
    """
    origin = source if isinstance(source, Location) else "The log config"
    data = _load_yaml(source) if isinstance(source, Location) else source
    try:
        return LogConfig.model_validate(data)
    except ValidationError as error:
        details = error.errors()[0]
        key_path = ".".join(str(part) for part in details["loc"] if "[" not in str(part))
        if details["type"] == "missing":
            raise UniRankError(f"{origin} lacks `{key_path}`.") from None
        reason = details["msg"].removeprefix("Value error, ")
        raise UniRankError(f"{origin} has an invalid `{key_path}`: {reason[0].lower()}{reason[1:]}.") from None


class _StringScalarLoader(UniqueKeyLoader):
    """Loads every scalar except null as a string: YAML would parse the country NO as false, and the id 010 as 8."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Return the data of `node`. In `null_values`, NULL and ~ are strings too."""
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if _normalize_key(key.value) == "null_values":
                for entry in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(entry, yaml.ScalarNode) and entry.value:
                        entry.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


for _tag in ("bool", "int", "float", "timestamp"):
    _StringScalarLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def _load_yaml(file: Location) -> Mapping[str, Any]:
    try:
        with file.open() as stream:
            if stream.size() > _MAX_CONFIG_BYTES:
                raise UniRankError(f"{file} is too large for a log config: the limit is {_MAX_CONFIG_BYTES:,} bytes.")
            data = yaml.load(stream.read(), _StringScalarLoader)
    except OSError as error:
        raise UniRankError(f"Cannot read {file}{'' if file.exists() else ': there is no such file'}.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise UniRankError(
            f"{file} is not valid YAML{f' near line {mark.line + 1}' if mark else ''}: {reason}."
        ) from None
    if not isinstance(data, Mapping):
        raise UniRankError(f"{file} must contain a mapping with keys such as `events`, `user` and `item`.")
    return data
