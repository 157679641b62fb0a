"""The schema of a dataset: its categorical fields and binary tasks."""

from dataclasses import dataclass
from typing import Any, Literal

from unirank.errors import UniRankError

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")
MAX_TASKS = 16  # the action table has a row for each of the 2**tasks label masks


@dataclass(frozen=True)
class Field:
    """A categorical input with codes from 0 to `size` - 1. Code 0 is padding and embeds to zero."""

    name: str
    size: int
    slots: int = 1  # above 1, a list; the embeddings of its non-zero codes are averaged
    per_event: bool = False  # a user field that can differ between a user's events


@dataclass(frozen=True)
class Task:
    """A binary label."""

    name: str
    delayed: bool = False  # it has its own outcome time, before which histories must not contain it
    weight: float = 1.0  # the loss weight
    partial: bool = False  # it is defined only on the `counted` rows, like a conversion given a click
    production: bool = False  # the events hold a production model's score for it


@dataclass(frozen=True)
class Schema:
    """Fields in model input order. The user id is first in `user`, and the item id is first in `item`.

    Raises:
        UniRankError: If the number of tasks is out of range, or a field has the name of a task or another field.
    """

    user: tuple[Field, ...]
    context: tuple[Field, ...]
    item: tuple[Field, ...]
    tasks: tuple[Task, ...]
    label_patterns: tuple[int, ...] = ()  # the label bit masks that can occur; empty means all
    weighted: bool = False  # each event has a loss weight
    sampled_negatives: bool = False  # the negatives were sampled, so scores are not probabilities

    def __post_init__(self) -> None:
        if not 1 <= len(self.tasks) <= MAX_TASKS:
            raise UniRankError(f"A dataset needs 1 to {MAX_TASKS} tasks, not {len(self.tasks)}.")
        names = [field.name for field in self.request_fields + self.event_fields]
        for name in names:
            if name in self.task_names:
                raise UniRankError(f"'{name}' is a label, so it cannot also be a feature.")
            if names.count(name) > 1:
                raise UniRankError(f"The field name '{name}' is used twice.")

    @property
    def task_names(self) -> list[str]:
        """The names of the tasks, in label bit order."""
        return [task.name for task in self.tasks]

    @property
    def delayed_tasks(self) -> dict[int, str]:
        """The names of the delayed tasks, by label bit."""
        return {bit: task.name for bit, task in enumerate(self.tasks) if task.delayed}

    @property
    def actions(self) -> tuple[int, ...]:
        """The label bit mask of each action code, starting at code 1."""
        return self.label_patterns or tuple(range(2 ** len(self.tasks)))

    @property
    def request_fields(self) -> tuple[Field, ...]:
        """The user fields, then the context fields."""
        return self.user + self.context

    @property
    def profile_fields(self) -> tuple[Field, ...]:
        """The fields that are stored once per user."""
        return tuple(field for field in self.user if not field.per_event)

    @property
    def per_event_request_fields(self) -> tuple[Field, ...]:
        """The request fields that are stored with each event."""
        return tuple(field for field in self.user if field.per_event) + self.context

    @property
    def event_fields(self) -> tuple[Field, ...]:
        """The fields of a history event or of the target: the item's, then the action."""
        return (*self.item, Field("action", len(self.actions) + 1))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        """Return the schema that `stored` describes, in the form that manifests and weight files hold."""
        user, context, item = (tuple(Field(**field) for field in stored[key]) for key in ("user", "context", "item"))
        tasks = tuple(Task(**task) for task in stored["tasks"])
        flags = stored.get("weighted", False), stored.get("sampled_negatives", False)
        return cls(user, context, item, tasks, tuple(stored["label_patterns"]), *flags)
