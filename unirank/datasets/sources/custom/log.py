"""Translation of a log config into a `LogSpec` like those of the built-in datasets."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unirank.datasets.readers.dataframes import save_dataframe
from unirank.datasets.readers.discovery import glob_files
from unirank.datasets.readers.table_spec import ParseOptions, normalize_name
from unirank.datasets.sources.custom.config import (
    MAX_SLOTS,
    FieldConfig,
    LabelConfig,
    LogConfig,
    TableConfig,
)
from unirank.datasets.sources.custom.table_builder import TableBuilder
from unirank.datasets.spec import CALENDAR_FEATURES, ITEM_ID, USER_ID, EntitySpec, Feature, Label, LogSpec
from unirank.errors import UniRankError
from unirank.storage import Location

_IMPLICIT_LABEL_NAME = "interaction"  # the label of a log that has only positives
_SUFFIX_LABEL_NAME = "click"  # the default name of the label in entries such as N26-1


def build_log_spec(config: LogConfig, base_directory: Location, default_name: str, temp_directory: Path) -> LogSpec:
    """Return the `LogSpec` of a custom log. Field types are inferred from the first rows of each table.

    Args:
        config: The log config.
        base_directory: The directory that relative paths start from.
        default_name: The dataset name if `config` has none.
        temp_directory: Where in-memory tables are saved as Parquet. It must outlive the preparation.

    Raises:
        UniRankError: A file is missing or unreadable, or the config is inconsistent.
    """
    options = ParseOptions(
        config.encoding,
        config.decimal,
        config.time_format,
        config.time_zone,
        value_rules_version=2,
        null_values=tuple(config.null_values),
        separator=config.separator,
        column_names=tuple(config.columns),
    )
    key_names = filter(None, (config.user, config.item))
    events = TableBuilder(_resolve_files(config.events, base_directory, temp_directory), options, *key_names)
    # Columns are numbered in the order in which they are added, so that order affects dataset fingerprints.
    if config.user:
        events.add_column(config.user, "id", sql_name="user_key")
    events.add_item_column(config, "item_key")
    if events.has_label_suffixes and not config.labels:
        config = config.model_copy(update={"labels": {_SUFFIX_LABEL_NAME: LabelConfig(column=config.item)}})
    time = events.add_column(config.time, "time") if config.time else None
    _validate_config(config)
    notes = [] if config.user else ["The log has no `user`, so every history is empty."]

    def build_entity(key: str, sql_key: str, table: TableConfig | None, fields: list[FieldConfig] | None) -> EntitySpec:
        build_event_feature = functools.partial(events.build_feature, is_item_field=sql_key == "item_key")
        if not table:
            return EntitySpec(sql_key, None, (), tuple(map(build_event_feature, _exclude_column(key, fields or []))))
        join_key = table.key or key
        side_options = dataclasses.replace(
            options,
            encoding=table.encoding or config.encoding,
            separator=table.separator,
            column_names=tuple(table.columns),
        )
        side_table = TableBuilder(_resolve_files(table.files, base_directory, temp_directory), side_options, join_key)
        side_table.add_column(join_key, "id", sql_name=sql_key)
        selected = side_table.select_default_fields(notes) if fields is None else fields
        selected = _exclude_column(join_key, _exclude_column(key, selected))
        _reject_target_columns(config, selected)
        event_fields = [field for field in selected if fields is not None and events.has_column(field.column)]
        table_features = tuple(side_table.build_feature(field) for field in selected if field not in event_fields)
        event_features = tuple(map(build_event_feature, event_fields))
        return EntitySpec(sql_key, side_table.build_raw_table(), table_features, event_features)

    _reject_target_columns(config, [*config.context_fields, *(config.user_fields or []), *(config.item_fields or [])])
    users = build_entity(config.user or "", "user_key", config.user_table, config.user_fields)
    items = build_entity(config.item, "item_key", config.item_table, config.item_fields)
    context = tuple(map(events.build_feature, config.context_fields))
    labels = tuple(_build_label(name, label, config, events) for name, label in config.labels.items())
    labels = labels or (Label(_IMPLICIT_LABEL_NAME, "true"),)
    score_columns = _get_production_score_columns(config, labels[0].name)
    labels = tuple(
        dataclasses.replace(label, production=events.add_number_column(score_columns[label.name]))
        if label.name in score_columns
        else label
        for label in labels
    )
    samples = events.build_condition_sql(config.samples) if config.samples else "true"
    weight = events.add_number_column(config.weight) if config.weight else None
    log = LogSpec(
        name=re.sub(r"[^A-Za-z0-9_.-]+", "-", config.name or default_name).strip("-.")[:40] or "log",
        events=events.build_raw_table(),
        users=users,
        items=items,
        time=time,
        labels=labels,
        context=context + (CALENDAR_FEATURES if time and config.calendar else ()),
        samples=samples,
        weight=weight,
        negatives=config.negatives,
        split=config.split,
        outcomes_follow_ties=True,
        min_user_events=config.min_user_events,
        has_users=bool(config.user),
        facts={
            "columns": {"user": config.user, "item": config.item, "time": config.time}
            | {f"production score of {label}": column for label, column in score_columns.items()},
            **({"notes": notes} if notes else {}),
        },
    )
    return _deduplicate_feature_names(log)


def _build_label(name: str, label: LabelConfig, config: LogConfig, events: TableBuilder) -> Label:
    given = label.given
    given_is_label = given and given.model_fields_set == {"column"} and given.column in config.labels
    return Label(
        name,
        events.build_condition_sql(label, required=not (given or config.samples or label.within is not None)),
        window=label.within,
        given=events.build_condition_sql(given) if given and not given_is_label else None,
        given_label=given.column if given and given_is_label else None,
        weight=label.weight,
        known_after=label.known_after,
    )


def _get_production_score_columns(config: LogConfig, first_label: str) -> dict[str, str]:
    """Return the production score column by label name. The top-level key applies to `first_label`."""
    columns = {name: label.production_score for name, label in config.labels.items()}
    columns[first_label] = config.production_score or columns.get(first_label)
    return {name: column for name, column in columns.items() if column}


def _validate_config(config: LogConfig) -> None:
    """Reject combinations of keys that contradict each other."""
    delayed_labels = [name for name, label in config.labels.items() if label.within is not None]
    if delayed_labels and not config.time:
        raise UniRankError(f"The label '{delayed_labels[0]}' has `within`, which needs a `time` column.")
    if not config.user:
        settings = {
            "user_table": config.user_table,
            "within": delayed_labels,
            "split: per_user": config.split == "per_user",
            "min_user_events": config.min_user_events,
        }
        if key := next((key for key, value in settings.items() if value), None):
            raise UniRankError(f"`{key}` needs a `user` column.")
    for name, label in config.labels.items():
        if label.known_after is not None and label.within is not None:
            raise UniRankError(
                f"The label '{name}' has both `within` and `known_after`."
                "\nUse `within` for an outcome that is a later row, and `known_after` for one in the ranked row."
            )
        if label.known_after and not config.time:
            raise UniRankError(f"The label '{name}' has a `known_after` above 0s, which needs a `time` column.")
        if label.given and label.given.column in (name, label.column) and label.given.model_fields_set == {"column"}:
            raise UniRankError(f"The label '{name}' cannot be `given` itself.")
    if config.split == "per_user" and config.time:
        raise UniRankError(
            "`split: per_user` would leak future events into training, so it needs a log without `time`."
        )
    if config.negatives == 0 and not config.labels:
        raise UniRankError("A log without `labels` contains only positives, so `negatives` cannot be 0.")
    if config.labels and not any(label.weight for label in config.labels.values()):
        raise UniRankError("At least one label needs a `weight` above 0.")
    if config.user and normalize_name(config.user) == normalize_name(config.item):
        raise UniRankError(f"`user` and `item` both name the column '{config.user}'.")


def _reject_target_columns(config: LogConfig, fields: Sequence[FieldConfig]) -> None:
    """Reject `fields` whose column is a label or a production score."""
    roles = {label.column: f"the label '{name}'" for name, label in config.labels.items()}
    score_columns = [config.production_score, *(label.production_score for label in config.labels.values())]
    roles |= {column: "the production model's scores" for column in score_columns if column}
    for field in fields:
        for column, role in roles.items():
            if normalize_name(column) == normalize_name(field.column):
                raise UniRankError(f"The column '{field.column}' contains {role}, so it cannot also be a field.")


def _exclude_column(name: str, fields: Sequence[FieldConfig]) -> list[FieldConfig]:
    return [field for field in fields if normalize_name(field.column) != normalize_name(name)]


def _resolve_files(sources: Sequence[Any], base_directory: Location, temp_directory: Path) -> tuple[Location, ...]:
    """Return the distinct files of `sources`: paths are globbed, and in-memory tables are saved."""
    files: list[Location] = []
    for source in sources:
        is_path = isinstance(source, str | os.PathLike | Location)
        files += glob_files(base_directory, str(source)) if is_path else [save_dataframe(source, temp_directory)]
    return tuple(dict.fromkeys(files))


def _deduplicate_feature_names(log: LogSpec) -> LogSpec:
    """Prefix colliding feature names with their group, and enforce `MAX_SLOTS`.

    Two tables may each have a `country`, and a field may share a built-in name such as `action` or `hour`.
    """
    reserved_names = (USER_ID.name, ITEM_ID.name, "action", *(label.name for label in log.labels))
    used_names = set(map(normalize_name, reserved_names))
    slot_count = 0

    def rename_features(features: tuple[Feature, ...], group: str) -> tuple[Feature, ...]:
        nonlocal slot_count
        renamed = []
        for feature in dict.fromkeys(features):
            name = feature.name
            while normalize_name(name) in used_names:
                name = f"{group}_{name}"
            used_names.add(normalize_name(name))
            slot_count += feature.slots
            renamed.append(dataclasses.replace(feature, name=name))
        return tuple(renamed)

    users, items = (
        dataclasses.replace(
            entity,
            table_features=rename_features(entity.table_features, group),
            event_features=rename_features(entity.event_features, group),
        )
        for entity, group in ((log.users, "user"), (log.items, "item"))
    )
    context = rename_features(log.context, "context")
    if slot_count > MAX_SLOTS:
        raise UniRankError(
            f"A log can have up to {MAX_SLOTS} fields, counting a list field `keep` times, not {slot_count}."
        )
    return dataclasses.replace(log, users=users, items=items, context=context)
