"""Work shared between samples is computed once, and leaks no information from one sample to another."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.models.support import get_small_settings
from unirank.data.batches import Buffer
from unirank.data.blocks import NEVER, Block
from unirank.data.published import PUBLISHED_SCHEMAS
from unirank.data.schema import Field
from unirank.data.synthetic import build_random_block
from unirank.layers.deduplication import Repeats
from unirank.models.registry import MODELS
from unirank.training.checks import SCHEMA, build_random_inputs, randomize_weights
from unirank.training.cost import measure_cost
from unirank.training.hardware import CPU
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe

EVENT_COUNT = 6


def build_purchase_buffer(bought_at):
    """Return one user's events at times 0, 10, ... 50. The second leads to a purchase at `bought_at`."""
    rng = np.random.default_rng(0)
    fields = [(field, 1) for field in SCHEMA.user] + [(field, EVENT_COUNT) for field in SCHEMA.context + SCHEMA.item]
    is_second_event = np.arange(EVENT_COUNT) == 1
    block = Block.build(
        SCHEMA,
        codes={field.name: rng.integers(1, field.size, (rows, field.slots)) for field, rows in fields},
        user_hash=np.zeros(1),
        user_events=np.array([EVENT_COUNT]),
        time=10 * np.arange(EVENT_COUNT),
        labels=np.where(is_second_event & (bought_at != NEVER), 0b101, 0b001),
        split=np.zeros(EVENT_COUNT),
        outcome_times={"buy": np.where(is_second_event, bought_at, NEVER)},
    )
    return Buffer([block], SCHEMA, CPU)


@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_delayed_outcome_affects_only_later_targets_in_batch(model):
    ranker = (
        Ranker(Recipe.resolve(model, get_small_settings(model) | {"precision": "float32"}, 0), SCHEMA).double().eval()
    )
    randomize_weights(ranker.model)
    for table in ranker.embeddings.weights:
        table.mul_(3000)

    def score_rows(buffer, *rows):
        return ranker(buffer.gather_batch(torch.tensor(rows), ranker.model.layout.length))

    bought, not_bought = build_purchase_buffer(bought_at=35), build_purchase_buffer(bought_at=NEVER)
    batched_scores = score_rows(bought, 4, 3, 5, 2)
    single_scores = torch.cat(
        [score_rows(bought, 4), score_rows(not_bought, 3), score_rows(bought, 5), score_rows(not_bought, 2)]
    )
    torch.testing.assert_close(batched_scores, single_scores, rtol=1e-9, atol=1e-10)
    if ranker.model.layout.length:
        assert not torch.allclose(batched_scores[:1], score_rows(not_bought, 4), rtol=1e-8, atol=1e-9)


def count_executed_flops(network, inputs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(inputs)
    return counter.get_total_flops()


def build_candidates(model, count, length, event_count=None, **settings):
    """Return `model`, and inputs with `count` targets that share one request and one window."""
    network = randomize_weights(
        Recipe.resolve(model, get_small_settings(model, length=length, **settings), 0).build_model(SCHEMA)
    )
    inputs = build_random_inputs(network.layout, [length if event_count is None else event_count] * count)
    first_sample = [0] * count
    return network, inputs._replace(request=inputs.request[first_sample], history=inputs.history[first_sample])


def get_expected_macs_per_slot(model):
    """Return the MACs per history slot of an additional candidate, with two layers and an event width of 12."""
    event_width, width = 12, 16
    if model in ("hiformer", "rankmixer", "tokenmixer", "ssr"):
        return 2 * event_width
    return {
        "zenith": 2 * (event_width + 44),
        "hemix": 4 * 2 * 2 * (event_width + 1),  # queries × heads × score and sum
        "onetrans": 4 * 2 * width * (1 + 0.5),  # tokens; the second layer has half of the slots
        "longer": 14 * 2 * width / 4,  # recent rows and tokens, on groups of four
        "hyformer": 2 * 2 * 2 * 2 * width,  # layers × queries × heads
        "mixformer": 2 * 4 * 2 * width,  # layers × tokens
        "infnet": (4 + 3 + 5 + 5) * 2 * width,  # the hubs of both layers
        "est": 2 * 7 * 2 * width,  # layers × fields
        "tokenformer": 2 * width,  # the second layer has a window
        "ultrahstu": 2 * width + 0.5 * 2 * 2 * 4 * width,  # after truncation, each head attends to hidden rows
        "din": 36 * event_width + 36 + event_width,
        "unimixer": 0,
        "dcnv2": 0,
    }[model]


@pytest.mark.parametrize("model", [name for name in MODELS if name != "lr"])
def test_additional_candidate_costs_only_its_attention_per_slot(model):
    def measure_additional_macs(length):
        small_batch_flops, large_batch_flops = (
            count_executed_flops(*build_candidates(model, count, length)) for count in (32, 64)
        )
        return (large_batch_flops - small_batch_flops) / 32 / 2

    assert (measure_additional_macs(64) - measure_additional_macs(32)) / 32 == get_expected_macs_per_slot(model)


@pytest.mark.parametrize(
    ("model", "million_macs"),
    [("onetrans", 11.3), ("longer", 43.0), ("hyformer", 6.7), ("tokenformer", 3.6), ("ultrahstu", 5.9)],
)
@torch.no_grad()
def test_additional_candidate_macs_match_documented_counts(model, million_macs):
    schema = PUBLISHED_SCHEMAS["kuairand"]
    schema = dataclasses.replace(schema, item=(Field("item_id", 100), *schema.item[1:]))
    recipe = Recipe.resolve(model, {"precision": "float32"}, 10**9)
    ranker, buffer = Ranker(recipe, schema).eval(), Buffer([build_random_block(schema, np.array([101]))], schema, CPU)
    batches = [buffer.gather_batch(torch.full([count], 100), 100) for count in (1, 9)]
    batches[1].target[:, 0] = torch.arange(1, 10)
    single_flops, large_batch_flops = (count_executed_flops(ranker, batch) for batch in batches)
    assert single_flops >= measure_cost(recipe, schema).flops
    assert (large_batch_flops - single_flops) / 8 / 2e6 == pytest.approx(million_macs, rel=0.04)


@pytest.mark.parametrize("model", ["tokenformer", "ultrahstu"])
def test_dropout_disables_deduplication_in_training(model):
    without_dropout, with_dropout = (build_candidates(model, 8, 32, dropout=rate) for rate in (0.0, 0.5))
    assert count_executed_flops(*with_dropout) > 2 * count_executed_flops(*without_dropout)
    assert count_executed_flops(with_dropout[0].eval(), with_dropout[1]) == count_executed_flops(*without_dropout)


@pytest.mark.parametrize("model", [name for name in MODELS if name not in ("lr", "unimixer", "onetrans", "ultrahstu")])
def test_padding_common_to_all_samples_costs_no_flops(model):
    short, long = (count_executed_flops(*build_candidates(model, 1, length, event_count=12)) for length in (32, 64))
    assert short == long


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=2), min_size=1, max_size=60))
def test_repeats_round_trip_restores_every_row(rows):
    rows = torch.tensor(rows)
    repeats = Repeats.from_rows(rows)
    assert torch.equal(repeats.each(repeats.select_unique(rows)), rows)
    assert len(repeats.select_unique(rows)) <= len(rows)


def test_repeats_is_identity_without_duplicates():
    windows = torch.arange(40).unfold(0, 8, 1)
    assert Repeats.from_rows(windows).select_unique(windows) is windows


def test_scoring_batches_grow_only_for_repeated_windows():
    buffer = build_purchase_buffer(bought_at=NEVER)
    assert [len(batch) for batch in buffer.split_for_scoring(torch.arange(6), 4)] == [4, 2]
    rows = torch.tensor([1] + [2] * 40 + [3])
    batches = buffer.split_for_scoring(rows, 4)
    assert [len(batch) for batch in batches] == [18, 24]
    assert torch.equal(torch.cat(batches), rows)
