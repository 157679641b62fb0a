import csv
import itertools
import math

import pytest
import torch

from tests import reference
from tests.models.support import measure_published_cost
from tests.support import SCHEMA, TINY_SETTINGS, assert_same_function
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.errors import UniRankError
from unirank.training.checks import build_random_inputs, check_model, randomize_weights
from unirank.training.recipe import Recipe

ENHANCEMENTS = ("spect", "attgate", "rope", "qknorm", "gnorm", "attres", "tau")
ALL_ENHANCEMENTS = dict.fromkeys(ENHANCEMENTS, True)
ALL_BUT_ATTRES = {name: True for name in ENHANCEMENTS if name != "attres"}
TOKENIZERS = ("chunk", "auto", "field", "random")


def test_onetrans_cost_matches_published_counts():
    cost = measure_published_cost("onetrans")
    assert (cost.nominal_dense_parameters, cost.dense_parameters) == (12_503_558, 12_503_558 - 591_104)
    assert round(cost.nominal_flops / 2e6, 1) == 112.8
    # Sharing events between samples means forming the first layer's queries for the 50 dropped slots too.
    assert round((cost.flops / 2 - 50 * 256**2) / 1e6, 1) == 89.2


def test_onetrans_parameter_counts_match_all_published_runs(test_data):
    with (test_data / "published" / "runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == "onetrans"]
    assert len(rows) == 50
    for row in rows:
        settings = {"width": row["token_dim"], "depth": row["num_layers"], "length": row["max_len"]}
        kind, _, choice = row["variant"].partition("_")
        if kind in ENHANCEMENTS:
            settings[kind] = True
        elif choice and kind != "scaling":
            settings[kind.removeprefix("attention")] = choice
        model = Recipe.resolve("onetrans", settings, 10**9).build_meta_model(PUBLISHED_SCHEMAS[row["dataset"]])
        assert model.dense_parameters + model.count_dead_parameters() == int(row["dense_params"]), row["variant"]


@pytest.mark.parametrize(
    ("settings", "added", "dead"),
    [
        ({"spect": True}, 512, 0),
        ({"attgate": True}, 196_608, 0),
        ({"rope": True, "attres": True}, 0, 0),
        ({"qknorm": True}, 1536, 384),
        ({"qknorm": True, "activation": "silu"}, 1536, 0),
        ({"gnorm": True}, 12_800, 512),
        ({"tau": True}, 6, 0),
        (ALL_ENHANCEMENTS, 512 + 196_608 + 1536 + 12_800 + 6 + 6144, 1536),
    ],
    ids=str,
)
def test_onetrans_enhancements_add_expected_parameters(settings, added, dead):
    model = Recipe.resolve("onetrans", settings, 10**9).build_meta_model(PUBLISHED_SCHEMAS["kuairand"])
    assert model.dense_parameters + model.count_dead_parameters() == 12_503_558 + added
    assert model.count_dead_parameters() == 591_104 + dead


@pytest.mark.parametrize(
    "settings",
    [{}, ALL_ENHANCEMENTS, ALL_BUT_ATTRES | {"depth": 1}, {"pruning": 0, "depth": 2}, ALL_ENHANCEMENTS | {"length": 0}],
    ids=str,
)
def test_onetrans_nominal_cost_matches_formula(settings):
    architecture = Recipe.resolve("onetrans", settings, 10**9).architecture
    D, T, rows = 256, 4, [slots + 2 * architecture.spect + 4 for slots in architecture.compute_history_lengths()]
    macs = architecture.length * 96 * D + T * 592 * D + 6 * (T * D * 128 + 128 * 64 + 64)
    for input_rows, output_rows in itertools.pairwise(rows):
        macs += input_rows * (4 + architecture.attgate) * D**2 + 2 * input_rows**2 * D + output_rows * 8 * D**2
    assert measure_published_cost("onetrans", **settings).nominal_flops == 2 * macs


def test_onetrans_history_lengths_follow_pruning_fraction():
    assert Recipe.resolve("onetrans", {}, 10**9).architecture.compute_history_lengths() == [100, 50, 25, 13]
    assert Recipe.resolve("onetrans", {"pruning": 0.29}, 10**9).architecture.compute_history_lengths()[1] == 71


def normalize_rows(module, S, Z):
    """Normalize history rows `S` and feature tokens `Z`. Without a history norm, the history result is unused."""
    rows = [row if module.shared is None else reference.norm(module.shared, row) for row in S.unbind(1)]
    if module.ends is not None:
        for end in (0, -1):
            rows[end] = reference.layer_norm(S[:, end], module.ends.weight[end], module.ends.bias[end])
    Z = reference.norm(module.shared if module.own is None else module.own, Z)
    return torch.cat([*(row[:, None] for row in rows), Z], dim=1).split([S.shape[1], Z.shape[1]], dim=1)


def apply_reference_rope(x, positions):
    columns, d = [], x.shape[-1]
    for a in range(d // 2):
        angle, first, second = positions * 10000 ** (-2 * a / d), x[..., 2 * a], x[..., 2 * a + 1]
        columns += [first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()]
    return torch.stack(columns, dim=-1)


def project_norm_last(module, token_inputs):
    hidden = [reference.silu(reference.token_linear(module.project, i, x)) for i, x in enumerate(token_inputs)]
    return torch.stack([reference.layer_norm(y, module.gain[i], module.shift[i]) for i, y in enumerate(hidden)], dim=1)


def compute_reference_logits(model, request, target, history, mask):
    """Every row is computed in every layer. Dead weights are given arbitrary values."""
    architecture, B = model.settings, len(request)
    Z = reference.tokenize(
        model.tokenizer,
        architecture.tokenizer,
        torch.cat([request, target], 1),
        architecture.tokens,
        architecture.embedding_width,
    )
    S, T, slots = reference.linear(model.embed, history), Z.shape[1], architecture.length
    if architecture.gnorm:
        S = reference.norm(model.event_norm, S)
    positions = torch.tensor([[row[:j].sum() for j in range(slots)] + [0] * T for row in mask], dtype=S.dtype)
    mask = torch.cat([mask, mask.new_ones(B, T)], dim=1)
    if architecture.spect:
        opening, closing = model.boundaries.opening.expand(B, 1, -1), model.boundaries.closing.expand(B, 1, -1)
        S = torch.cat([opening, S, closing], dim=1)
        mask, positions = (torch.cat([x[:, -1:], x, x[:, -1:]], dim=1) for x in (mask, positions))
    totals = [0] * architecture.heads
    for layer in model.layers:
        n, attention = S.shape[1], layer.attention
        YS, YZ = normalize_rows(layer.attention_norm, S, Z)
        q, k, v = (
            torch.cat([YS if shared is None else reference.linear(shared, YS), reference.linear(per_token, YZ)], dim=1)
            for shared, per_token in (
                (layer.query, layer.own_query),
                (layer.key, layer.own_key),
                (layer.value, layer.own_value),
            )
        )
        attention_mask = (torch.arange(n + T) <= torch.arange(n + T)[:, None]) & mask[:, None]
        heads = []
        for head, (head_query, head_key, head_value) in enumerate(
            zip(*(x.chunk(architecture.heads, dim=2) for x in (q, k, v)), strict=True)
        ):
            if architecture.qknorm:
                bias = 0.7 if attention.key_norm.bias is None else attention.key_norm.bias
                head_query = reference.norm(attention.query_norm, head_query)
                head_key = reference.layer_norm(head_key, attention.key_norm.weight, bias)
            if architecture.rope:
                head_query = apply_reference_rope(head_query, positions)
                head_key = apply_reference_rope(head_key, positions)
            scores = (
                (attention.tau[head] if architecture.tau else 1)
                * head_query
                @ head_key.mT
                / math.sqrt(head_query.shape[2])
            )
            totals[head] = scores + totals[head] if architecture.attres else scores
            heads.append(
                reference.attention_weights(totals[head], attention_mask, architecture.activation) @ head_value
            )
        A = torch.cat(heads, dim=2)
        if architecture.attgate:
            A = A * reference.linear(layer.gate, torch.cat([YS, YZ], dim=1)).sigmoid()
        X = torch.cat([S, Z], dim=1) + reference.linear(layer.output, A)

        pruned_count = math.floor(architecture.pruning * slots)
        slots -= pruned_count
        output_indices = [i for i in range(n + T) if not architecture.spect <= i < architecture.spect + pruned_count]
        X, mask, positions = X[:, output_indices], mask[:, output_indices], positions[:, output_indices]
        totals = [total[:, output_indices][:, :, output_indices] for total in totals]
        S, Z = X[:, :-T], X[:, -T:]
        YS, YZ = normalize_rows(layer.feed_forward_norm, S, Z)
        S = S + (YS if layer.feed_forward is None else reference.feed_forward(layer.feed_forward, YS, torch.relu))
        Z = Z + reference.feed_forward(layer.own_feed_forward, YZ, torch.relu)
    return reference.towers(model.towers, Z.flatten(1))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length": 0},
        {"depth": 1},
        {"pruning": 0},
        {"pruning": 0.9, "heads": 1, "tokens": 1},
        *({"tokenizer": name} for name in TOKENIZERS),
        *({"activation": name} for name in reference.ACTIVATIONS),
        *({name: True} for name in ENHANCEMENTS),
        *({"tokenizer": name, "gnorm": True} for name in TOKENIZERS),
        {"qknorm": True, "attres": True},
        {"qknorm": True, "activation": "sigmoid"},
        ALL_ENHANCEMENTS,
        ALL_BUT_ATTRES,
        ALL_BUT_ATTRES | {"depth": 1},
        ALL_ENHANCEMENTS | {"activation": "silu", "pruning": 0.25},
        ALL_ENHANCEMENTS | {"length": 0},
    ],
    ids=str,
)
def test_onetrans_matches_reference_implementation(settings, monkeypatch):
    if settings.get("gnorm"):
        monkeypatch.setattr(reference, "project", project_norm_last)
    model = randomize_weights(
        Recipe.resolve("onetrans", TINY_SETTINGS | {"depth": 3} | settings, 0).build_model(SCHEMA)
    )
    assert_same_function(model, compute_reference_logits, build_random_inputs(model.layout, [6, 0, 4, 1, 6]))


@pytest.mark.parametrize(
    "settings",
    [
        *({name: True} for name in ENHANCEMENTS),
        ALL_ENHANCEMENTS,
        ALL_ENHANCEMENTS | {"activation": "gelu", "tokenizer": "field"},
    ],
    ids=str,
)
def test_onetrans_enhancements_pass_check_model(settings):
    check_model("onetrans", TINY_SETTINGS | {"depth": 3} | settings)


@pytest.mark.slow
def test_onetrans_enhancements_match_eager_when_compiled():
    check_model("onetrans", TINY_SETTINGS | ALL_ENHANCEMENTS, compiled=True)


@pytest.mark.parametrize("settings", [{}, ALL_ENHANCEMENTS], ids=str)
def test_onetrans_scores_are_invariant_to_padding_without_pruning(settings):
    short, long = (
        Recipe.resolve("onetrans", TINY_SETTINGS | settings | {"pruning": 0, "length": n}, 0).build_model(SCHEMA)
        for n in (6, 9)
    )
    long.double().load_state_dict(randomize_weights(short).state_dict())
    inputs = build_random_inputs(short.layout, [6, 0, 3])
    torch.testing.assert_close(
        long(inputs._replace(history=torch.nn.functional.pad(inputs.history, (3, 0)))), short(inputs)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 3}, "heads"),
        ({"rope": True, "heads": 8}, "rope"),
        ({"pruning": 1}, "pruning"),
        ({"depth": 1, "pruning": 0.25}, "pruning"),
        ({"depth": 1, "attres": True}, "attres"),
        ({"tokenizer": "field", "tokens": 2}, "tokens"),
    ],
)
def test_onetrans_rejects_invalid_settings(settings, message):
    with pytest.raises(UniRankError, match=message):
        Recipe.resolve("onetrans", TINY_SETTINGS | settings, 0)
