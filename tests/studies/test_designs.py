"""The variants that `scale` and `handbook` build, and the validation of the multi-seed studies' options."""

import csv
import itertools

import pytest

import unirank
from tests.studies.support import build_scaling_design, build_variant
from unirank.cli.options import parse_axes, parse_models
from unirank.errors import UniRankError
from unirank.studies.design.ablations import Ablation, build_handbook_design
from unirank.studies.design.scaling_grid import AXES


@pytest.fixture
def published_runs(test_data):
    with (test_data / "published" / "runs.csv").open() as file:
        return list(csv.DictReader(file))


def test_joint_design_has_each_pair_of_sizes_once(small_demo):
    points = [variant.default_settings for variant in build_scaling_design(small_demo, joint=True).variants.values()]
    for first_axis, second_axis in itertools.combinations(AXES, 2):
        assert len({(point[first_axis], point[second_axis]) for point in points}) == len(points) == 25


def test_scaling_design_of_paper_preset_matches_published_runs(small_demo, published_runs):
    expected = {
        (run["model"], *(float(run[key]) for key in ("token_dim", "num_layers", "max_len")))
        for run in published_runs
        if run["variant"].startswith("scaling_")
    }
    variants = build_scaling_design(small_demo, ("onetrans", "rankmixer"), preset="paper").variants.values()
    assert {(variant.model, *(variant.default_settings[axis] for axis in AXES)) for variant in variants} == expected


def test_handbook_design_of_paper_preset_matches_published_ablations(small_demo, published_runs):
    expected = {
        (run["model"], run["variant"].rpartition("_")[2], int(run["token_dim"]))
        for run in published_runs
        if not run["variant"].startswith(("scaling_", "main"))
    }
    pairs = [
        (ablation, build_variant(small_demo, model, preset="paper"))
        for ablation in Ablation.load_all([])
        for model in ablation.bases
    ]
    design = build_handbook_design(pairs, small_demo.manifest.schema)
    entries = [(label, design.variants[label.variant_key]) for label in design.labels]
    assert {
        (variant.model, label.label, variant.default_settings["width"])
        for label, variant in entries
        if not label.is_base
    } == expected
    assert [label.label for label in design.labels if label.is_base] == ["auto", "chunk", "softmax", "base", "adamw"]
    assert all((variant.search == "ladder") == (label.group == "optimizers") for label, variant in entries)


@pytest.mark.parametrize(
    ("function_name", "options", "message"),
    [
        ("scale", {"model": None}, "Name the model"),
        ("scale", {"model": "rankmixer", "axes": "widht"}, "Did you mean 'width'"),
        ("scale", {"model": "lr", "axes": "width"}, "--axis width is not a setting of lr"),
        ("scale", {"model": "rankmixer", "axes": {"width": ["8", "x"]}}, "must be an integer"),
        ("scale", {"model": "onetrans", "axes": {"width": [8, 9]}}, "can't run at width 9"),
        ("scale", {"model": "rankmixer", "axes": "width", "settings": {"width": 8}}, "--set fixes width"),
        ("scale", {"model": "rankmixer", "axes": "width", "joint": True}, "two or three axes"),
        ("scale", {"model": "rankmixer", "seeds": 0}, "--seeds"),
        ("benchmark", {"models": ["lr", "rankmixer"], "settings": {"widht": 8}}, "Did you mean 'width'"),
        ("benchmark", {"models": ["lr", "rankmixer"], "trials": 9000}, "the limit is 10,000"),
        ("handbook", {"ablations": "tokenisers"}, "Did you mean 'tokenizers'"),
        ("handbook", {"ablations": "activations", "model": "lr"}, "nothing to compare"),
        ("handbook", {"ablations": "absent.yaml"}, "Cannot read the ablation"),
    ],
)
def test_multi_seed_study_rejects_invalid_options(small_demo, tmp_path, function_name, options, message):
    with pytest.raises(UniRankError, match=message):
        getattr(unirank, function_name)(dataset=small_demo.directory, home=tmp_path, dry_run=True, **options)


def test_parse_models_and_parse_axes_split_comma_separated_lists():
    assert parse_models(["RankMixer,lr"], ["din"]) == ["rankmixer", "lr", "din"]
    assert parse_axes(["width=8,16", "depth,length"]) == {"width": ["8", "16"], "depth": None, "length": None}
