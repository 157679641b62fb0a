import pytest

from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.errors import UniRankError
from unirank.training.recipe import Recipe


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (126_000, {"width": 64, "depth": 2, "length": 32, "batch_size": 256}),
        (256e6, {"width": 256, "batch_size": 8192}),
    ],
)
def test_resolve_chooses_defaults_by_sample_count(samples, expected):
    assert Recipe.resolve("rankmixer", {}, samples).get_settings().items() >= expected.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"widht": 3}, "Did you mean 'width'"),
        ({"width": "1.5"}, "'width' must be an integer"),
        ({"width": 0}, "'width' must be at least 1"),
        ({"depth": 10**6}, "'depth' must be at most"),
        ({"learning_rate": "nan"}, "'learning_rate' must be a number"),
        ({"tokenizer": "chunks"}, "one of chunk, auto, field, random"),
        ({"tokenizer": "random", "tokens": 44}, r"at most the field count \(43\)"),
    ],
)
def test_resolve_reports_invalid_setting(settings, message):
    with pytest.raises(UniRankError, match=message):
        Recipe.resolve("rankmixer", settings, 1000).build_meta_model(PUBLISHED_SCHEMAS["kuairand"])


def test_resolve_parses_string_values():
    raw_settings = {
        "width": " 1e2",
        "learning_rate": "3E-4",
        "tokenizer": "Auto",
        "compile": False,
        "micro_batch": "auto",
    }
    expected = {"width": 100, "learning_rate": 0.0003, "tokenizer": "auto", "compile": "off", "micro_batch": None}
    assert Recipe.resolve("rankmixer", raw_settings, 1000).get_settings().items() >= expected.items()
