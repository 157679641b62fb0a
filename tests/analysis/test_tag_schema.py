"""The encoding of MLflow tags."""

from unirank.tracking.schema import decode_tags, encode_tags, get_group_tag_name, list_groups

VALUES = {"study": "7", "trial": 7, "simulated": False, "chosen": {"width": 8}, "tasks": ["click"], "axis.width": "8"}
STORED_TAGS = {
    "unirank.study": "7",
    "unirank.trial": "7",
    "unirank.simulated": "False",
    "unirank.chosen": '{"width": 8}',
    "unirank.tasks": '["click"]',
    "unirank.axis.width": "8",
}


def test_encode_tags_produces_stored_format():
    assert {name: str(value) for name, value in encode_tags(VALUES).items()} == STORED_TAGS


def test_decode_tags_restores_types():
    assert decode_tags({name.removeprefix("unirank."): text for name, text in STORED_TAGS.items()}) == VALUES


def test_list_groups_inverts_get_group_tag_name():
    tags = {get_group_tag_name("ablation", "a.b"): "base", get_group_tag_name("axis", "width"): "8"}
    assert list_groups(tags, "ablation") == ["a.b"]
