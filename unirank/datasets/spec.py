"""The specification of a raw log, and the rules for preparing it. Expressions are DuckDB SQL over one table's columns.

These dataclasses are stored in codebooks and hashed into dataset fingerprints, so their stored keys and literal values,
SQL included, must not change.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unirank.data.schema import Task
from unirank.datasets.readers.table_spec import RawTable
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.serialization import add_field, stored_as
from unirank.storage import Location

PROTOCOLS = ("strict", "paper")


@dataclass(frozen=True)
class EncodingSpec:
    """The mapping from a feature's values to integer codes.

    Attributes:
        min_count: Values with fewer occurrences get `oov_code`.
        oov_code: The code of out-of-vocabulary values.
        absent_code: The code for a user or item that has no row in its side table.
        null_code: The code of a null. With None, null is treated as an ordinary value.
        keeps_unused: Whether side-table values that occur in no event also get codes.
        value_range: The inclusive bounds of a fixed integer vocabulary, used instead of the observed values.
        verbatim: Whether each value is its own code.
        max_vocabulary: Only this many of the most frequent values get codes.
    """

    min_count: int = 2
    oov_code: int = field(default=0, metadata=stored_as("unknown"))
    absent_code: int = field(default=0, metadata=stored_as("absent"))
    null_code: int | None = field(default=None, metadata=stored_as("missing"))
    keeps_unused: bool = False
    value_range: tuple[int, int] | None = field(default=None, metadata=stored_as("values"))
    verbatim: bool = False
    max_vocabulary: int | None = field(default=None, metadata=stored_as("most"))

    @property
    def first_code(self) -> int:
        """The smallest code that is not reserved."""
        return max(self.oov_code, self.absent_code, self.null_code or 0) + 1


# Values that occur once share the OOV bucket, so that its embedding is trained. Code 0 is reserved for padding.
STRICT_ENCODING = EncodingSpec(min_count=2, oov_code=1, absent_code=1)


@dataclass(frozen=True)
class Feature:
    """A categorical input field.

    Attributes:
        name: The field's name in the schema.
        sql: The expression for its value.
        paper_encoding: Its encoding under the paper protocol.
        slots: If above 1, values are lists, which are truncated to this length.
        numeric: Whether values are bucketed at quantiles. With None, this is inferred from the training values.
        leaks: Whether it leaks a label, in which case only the paper protocol includes it.
        trusted: Whether it is exempt from the leakage check.
    """

    name: str
    sql: str
    paper_encoding: EncodingSpec = field(default=EncodingSpec(), metadata=stored_as("paper"))
    slots: int = 1
    numeric: bool | None = False
    leaks: bool = False
    trusted: bool = True

    @property
    def column(self) -> str:
        """The name of its column in intermediate tables and in the codebook."""
        return f"value:{self.name}"


USER_ID = Feature("user_id", "user", EncodingSpec(min_count=1))
ITEM_ID = Feature("item_id", "item", EncodingSpec(min_count=1))


@dataclass(frozen=True)
class Label:
    """The binary label of one task.

    Attributes:
        name: The task's name.
        sql: A condition that holds on a positive row or, for a delayed label, on the later outcome row.
        window: The attribution window of a delayed label, in seconds.
        paper_window: The window under the paper protocol, if it differs.
        given: A condition that selects the rows that count for this task.
        given_label: The name of another label. Only rows where that label is positive count for this task.
        weight: The task's weight in the loss.
        production: The expression for a production model's score.
        known_after: For a label in the ranked row itself, the seconds for which histories must not show it.
        horizon: The seconds after a sample at which this label, and any that it is given, is final. The task counts
            only on samples for which that is not after the cutoff. `PreparationRules.apply_to` sets it under the
            strict protocol.
    """

    name: str
    sql: str
    window: float | None = None
    paper_window: float | None = None
    given: str | None = None
    given_label: str | None = None
    weight: float = 1.0
    production: str | None = None
    known_after: float | None = add_field(None)
    horizon: float | None = add_field(None)

    @property
    def delayed(self) -> bool:
        """Whether a later outcome row sets the label."""
        return self.window is not None

    def build_task(self, *, strict: bool) -> Task:
        """Return this label's task in the schema, under the strict protocol if `strict`."""
        has_outcome_time = strict if self.delayed else bool(self.known_after)
        is_partial = bool(self.given or self.given_label or self.horizon)
        return Task(self.name, has_outcome_time, self.weight, is_partial, bool(self.production))


@dataclass(frozen=True)
class EntitySpec:
    """The users or the items: their key, their side table, and the features read from it and from each event."""

    key: str
    table: RawTable | None = None
    table_features: tuple[Feature, ...] = ()
    event_features: tuple[Feature, ...] = ()


@dataclass(frozen=True)
class OutcomeTable:
    """A table of outcomes. Each labels its user's earlier samples that have the same `subject`."""

    table: RawTable
    time: str  # an expression, in microseconds
    subject: str  # an expression that is valid over both this table and the item table


@dataclass(frozen=True)
class PublishedCounts:
    """The counts that the paper reports for a dataset's full release."""

    samples: int
    users: int
    items: int
    max_user_events: int = field(metadata=stored_as("longest"))
    raw_rows: int | None = None


@dataclass(frozen=True)
class LogSpec:
    """An event log with its side tables. Event features can also read the timestamp column `local_time`.

    Attributes:
        name: The dataset's name.
        events: The event table. Rows with equal times keep their file and row order.
        users: The user key, side table and features.
        items: The item key, side table and features.
        time: A column of `events`. With None, row order is time order.
        labels: One label per task. A label's index is its bit in label masks.
        context: The features of the request.
        samples: A condition that selects the ranked rows. Other rows can only be outcomes.
        drop_conditions: Pairs of a drop reason and the condition under which a row is dropped for it.
        outcomes: A separate table of outcomes for the delayed labels.
        weight: The expression for a sample's weight.
        negatives: The number of negatives sampled per row. With None, they are sampled if a label is always positive.
        split: "days" splits the dates 8:1:1, and "time" does so unless the sample counts would be too uneven.
            "per_user" splits each user's rows. "last_label" is for a last label that is not recorded to the log's end.
        min_user_events: Users with fewer events are dropped.
        first_per_item: Whether only a user's earliest sample of each item is kept.
        outcomes_follow_ties: Whether an outcome at a sample's own time counts as later, regardless of row order.
        ties_by_item: Whether samples with equal times are ordered by item.
        needs_positive: Whether the paper protocol drops users without a positive label.
        freezes_items: Whether the paper protocol gives each item the feature values of its latest sample.
        label_patterns: The label masks that can occur. If empty, all can.
        published: The paper's counts, for comparison.
        simulated: Whether the log comes from the simulator.
        has_users: Whether the log has a user id. Otherwise the user key is generated, and histories are empty.
        facts: Extra entries for the manifest's `facts`.
    """

    name: str
    events: RawTable
    users: EntitySpec
    items: EntitySpec
    time: str | None
    labels: tuple[Label, ...]
    context: tuple[Feature, ...] = ()
    samples: str = "true"
    drop_conditions: tuple[tuple[str, str], ...] = field(default=(), metadata=stored_as("rejects"))
    outcomes: OutcomeTable | None = None
    weight: str | None = None
    negatives: int | None = 0
    split: Literal["days", "time", "per_user", "last_label"] = "days"
    min_user_events: int = 10
    first_per_item: bool = False
    outcomes_follow_ties: bool = False
    ties_by_item: bool = False
    needs_positive: bool = False
    freezes_items: bool = False
    label_patterns: tuple[int, ...] = ()
    published: PublishedCounts | None = None
    simulated: bool = False
    has_users: bool = add_field(True)
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tables(self) -> dict[str, RawTable]:
        """The log's tables by role: "events" and, if present, "outcomes", "users" and "items"."""
        outcomes = self.outcomes.table if self.outcomes else None
        tables = {"events": self.events, "outcomes": outcomes, "users": self.users.table, "items": self.items.table}
        return {role: table for role, table in tables.items() if table}

    @property
    def files(self) -> tuple[Location, ...]:
        """The raw files of all tables."""
        return tuple(file for table in self.tables.values() for file in table.files)

    @property
    def event_features(self) -> tuple[Feature, ...]:
        """The user, context and item features that are read from the event table."""
        return self.users.event_features + self.context + self.items.event_features

    @property
    def keeps_new_users(self) -> bool:
        """Whether users without training events are kept."""
        return self.min_user_events == 0

    @property
    def frozen_features(self) -> tuple[Feature, ...]:
        """The item features that take their value from the item's latest sample."""
        return self.items.event_features if self.freezes_items else ()

    @property
    def delayed_label_mask(self) -> int:
        """The bit mask of the delayed labels."""
        return sum(label.delayed << bit for bit, label in enumerate(self.labels))

    @property
    def longest_horizon_label(self) -> Label | None:
        """The label that is final last, or None if no label has a `horizon`."""
        labels = [label for label in self.labels if label.horizon]
        # Among equal horizons, prefer the label that the others inherit theirs from.
        return max(labels, key=lambda label: (label.horizon, not label.given_label), default=None)

    def replace_tables(self, tables: Mapping[str, RawTable]) -> LogSpec:
        """Return a copy in which `tables`, keyed by role, replace the current ones."""
        tables = self.tables | dict(tables)
        return dataclasses.replace(
            self,
            events=tables["events"],
            users=dataclasses.replace(self.users, table=tables.get("users")),
            items=dataclasses.replace(self.items, table=tables.get("items")),
            outcomes=self.outcomes and dataclasses.replace(self.outcomes, table=tables["outcomes"]),
        )

    def strip_files(self) -> LogSpec:
        """Return a copy whose tables list no files, so that it can be hashed and stored without paths."""
        return self.replace_tables({role: dataclasses.replace(table, files=()) for role, table in self.tables.items()})


@dataclass(frozen=True)
class PreparationRules:
    """The options that determine a log's samples. None selects the dataset's default.

    Raises:
        UniRankError: If `protocol` is unknown, or a value is out of range.
    """

    protocol: str = "strict"
    user_fraction: float = 1.0
    min_user_events: int | None = None
    split_dates: tuple[str, str] | None = None  # the starts of validation and test: ISO 8601, in the log's time zone
    min_count: int | None = None
    max_vocabulary: int | None = None
    label_window: float | None = None  # seconds

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise build_unknown_name_error("protocol", self.protocol, PROTOCOLS)
        if not 0 < self.user_fraction <= 1:
            raise UniRankError(f"user_fraction must be above 0 and at most 1, not {self.user_fraction}.")
        for name, minimum in (("min_user_events", 0), ("min_count", 1), ("max_vocabulary", 1), ("label_window", 0)):
            if (value := getattr(self, name)) is not None and not value >= minimum:
                raise UniRankError(f"{name} must be at least {minimum}, not {value}.")

    @property
    def strict(self) -> bool:
        """Whether the protocol is "strict"."""
        return self.protocol == "strict"

    def get_encoding(self, feature: Feature) -> EncodingSpec:
        """Return the encoding of `feature` under this protocol, with `min_count` and `max_vocabulary` applied."""
        encoding = STRICT_ENCODING if self.strict else feature.paper_encoding
        return dataclasses.replace(
            encoding, min_count=self.min_count or encoding.min_count, max_vocabulary=self.max_vocabulary
        )

    def apply_to(self, log: LogSpec) -> LogSpec:
        """Return a copy of `log` with only this protocol's features, and with these rules overriding its defaults.

        Raises:
            UniRankError: If `label_window` is set, but `log` has no delayed label.
        """

        def filter_features(features: tuple[Feature, ...]) -> tuple[Feature, ...]:
            return tuple(feature for feature in features if not (feature.leaks and self.strict))

        def resolve_window(label: Label) -> Label:
            default_window = label.window if self.strict else label.paper_window or label.window
            window = default_window if self.label_window is None or not label.delayed else self.label_window
            return dataclasses.replace(label, window=window, paper_window=None)

        if self.label_window is not None and not any(label.delayed for label in log.labels):
            raise UniRankError(f"label_window has no effect, because {log.name} has no delayed label.\nRemove it.")
        labels = tuple(map(resolve_window, log.labels))
        return dataclasses.replace(
            log,
            labels=tuple(_resolve_horizon(label, labels) for label in labels) if self.strict else labels,
            users=dataclasses.replace(log.users, event_features=filter_features(log.users.event_features)),
            context=filter_features(log.context),
            needs_positive=log.needs_positive and not self.strict,
            freezes_items=log.freezes_items and not self.strict,
            min_user_events=log.min_user_events if self.min_user_events is None else self.min_user_events,
        )


def _resolve_horizon(label: Label, labels: tuple[Label, ...]) -> Label:
    """Return `label` with the longest delay of itself and of the `labels` that it is transitively given as `horizon`.

    A label in the ranked row would reveal the label that it is given, so its `known_after` defaults to that delay.
    """
    labels_by_name, chain = {other.name: other for other in labels}, [label]
    while (parent := labels_by_name.get(chain[-1].given_label or "")) and parent not in chain:
        chain.append(parent)
    horizon = max(member.window or member.known_after or 0 for member in chain) or None
    known_after = horizon if label.known_after is None and not label.delayed else label.known_after
    return dataclasses.replace(label, horizon=horizon, known_after=known_after)


CALENDAR_FEATURES = (
    Feature("day_of_week", "isodow(local_time)::TINYINT", EncodingSpec(value_range=(1, 7))),
    Feature("is_weekend", "(isodow(local_time) > 5)::TINYINT", EncodingSpec(value_range=(0, 1))),
    Feature("hour", "hour(local_time)::TINYINT", EncodingSpec(value_range=(0, 23))),
)


def build_bucket_sql(sql: str, edges: tuple[int, ...]) -> str:
    """Return an expression for the zero-based bucket index of the expression `sql` among `edges`.

    A value equal to an edge falls in the lower bucket, and a null in the first.
    """
    return " + ".join(f"coalesce({sql} > {edge}, false)::INTEGER" for edge in edges)
