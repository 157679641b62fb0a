"""The names and string encodings of UniRank's MLflow tags and artifacts, for both writing and reading."""

import json
from collections.abc import Mapping
from typing import Any

TAG_PREFIX = "unirank."
DEFINITION_ARTIFACT = "definition.json"
# A trial's tag `GROUP_TAG.NAME` holds its size on the axis NAME, or its variant in the ablation NAME.
AXIS_GROUP, ABLATION_GROUP = "axis", "ablation"
# The MODEL in the metrics `production/SPLIT/TASK/MODEL/METRIC`, by role.
PRODUCTION_METRIC_NAMES = {"production": "theirs", "candidate": "ours"}

_JSON_TAGS = frozenset({"base", "chosen", "cost", "objective_tasks", "searched", "tasks", "train_options"})
_BOOLEAN_TAGS = frozenset({"negatives_drawn", "simulated"})
_INTEGER_TAGS = frozenset({"best_trial", "trial"})


def encode_tags(values: Mapping[str, object]) -> dict[str, object]:
    """Return `values` as the tags of a `RunRecord`: prefixed, and serialized where `str` would lose the type."""
    return {f"{TAG_PREFIX}{name}": _encode_tag(name, value) for name, value in values.items()}


def decode_tags(tags: Mapping[str, str]) -> dict[str, Any]:
    """Return the `tags` of a `StoredRun`, which have no prefix, with JSON, boolean and integer values parsed."""
    return {name: _decode_tag(name, text) for name, text in tags.items()}


def get_group_tag_name(group_tag: str, group: str) -> str:
    """Return the unprefixed name of the tag for `group`, such as "axis.width" for `group_tag` "axis"."""
    return f"{group_tag}.{group}"


def list_groups(tags: Mapping[str, object], group_tag: str) -> list[str]:
    """Return the groups that unprefixed `tags` name under `group_tag`, such as the axes that a trial lies on."""
    prefix = get_group_tag_name(group_tag, "")
    return [name.removeprefix(prefix) for name in tags if name.startswith(prefix)]


def get_leave_one_out_artifact(split: str) -> str:
    """Return the name of the artifact that holds a trial's leave-one-out metrics on `split`."""
    return f"{split}_leave_one_out.json"


def _encode_tag(name: str, value: object) -> object:
    if name in _JSON_TAGS:
        return json.dumps(value)
    return str(value) if name in _BOOLEAN_TAGS else value


def _decode_tag(name: str, text: str) -> Any:
    if name in _JSON_TAGS:
        return json.loads(text)
    if name in _BOOLEAN_TAGS:
        return text == "True"
    return int(text) if name in _INTEGER_TAGS else text
