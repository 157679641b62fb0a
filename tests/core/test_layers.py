import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.support import SCHEMA, build_random_buffer
from unirank.layers.embeddings import Embeddings, Layout
from unirank.layers.linear import PerTokenLinear, linear
from unirank.layers.mixing import TokenMixing
from unirank.layers.multi_head import build_causal_mask, compute_absorbed_attention, compute_attention
from unirank.layers.rows import sum_rows_by_id
from unirank.layers.towers import Towers
from unirank.layers.windows import window_dot, window_sum
from unirank.training.hardware import CPU


def test_token_mixing_handles_width_not_divisible_by_tokens():
    mixed = TokenMixing(3, 4)(torch.arange(12).view(1, 3, 4))
    assert mixed.tolist() == [[[0, 1, 4, 5], [8, 9, 2, 3], [6, 7, 10, 11]]]


def test_linear_layers_have_published_initial_scales():
    torch.manual_seed(0)
    stack = PerTokenLinear(4, 256, 512, init="stack").weight
    assert stack.abs().max().item() == pytest.approx(0.00671, rel=0.01)
    assert stack.std().item() == pytest.approx(0.00388, rel=0.01)
    assert linear(96, 256).weight.std().item() == pytest.approx(0.0754, rel=0.02)
    assert PerTokenLinear(4, 256, 256, init="ordinary").weight.std().item() == pytest.approx(0.0625, rel=0.01)


@given(st.integers(1, 5), st.integers(0, 7), st.integers(1, 9), st.integers(0, 99))
def test_window_products_match_gathered_windows(batch_size, length, event_count, seed):
    torch.manual_seed(seed)
    rows = torch.randn(event_count - 1, 3, dtype=torch.float64, requires_grad=True)
    query = torch.randn(batch_size, 3, dtype=torch.float64, requires_grad=True)
    history = torch.randint(event_count, (batch_size, length))
    events = torch.cat([rows.new_zeros(1, 3), rows])
    actual = window_sum(events, history, window_dot(events, history, query).cos())
    expected = (events[history] * (events[history] * query[:, None]).sum(-1, keepdim=True).cos()).sum(1)
    results = [
        (result, *torch.autograd.grad(result.sin().sum(), [rows, query], retain_graph=True))
        for result in (actual, expected)
    ]
    torch.testing.assert_close(*results)


@given(st.lists(st.tuples(st.integers(0, 2**31 - 1) | st.integers(0, 4), st.integers(-99, 99)), min_size=1))
def test_sum_rows_by_id_matches_reference(pairs):
    expected_sums = {}
    for row_id, value in sorted(pairs):
        expected_sums[row_id] = expected_sums.get(row_id, 0) + value
    ids, values = torch.tensor(pairs, dtype=torch.int32).T
    unique_ids, sums = sum_rows_by_id(ids, values[:, None] * torch.tensor([1.0, -2.0]))
    assert unique_ids.tolist() == list(expected_sums)
    assert sums.tolist() == [[total, -2 * total] for total in expected_sums.values()]


@pytest.mark.parametrize("widths", [{}, {"id_width": 6}, {"action_width": 4}], ids=str)
def test_embeddings_match_one_table_per_field(widths):
    layout = Layout(SCHEMA, length=4, embedding_width=2, **widths)
    embeddings = Embeddings(layout, CPU)
    tables, offsets = {}, dict.fromkeys(embeddings.widths, 0)
    for field in SCHEMA.request_fields + SCHEMA.event_fields:
        width = layout.get_field_width(field)
        tables[field] = embeddings.weights[embeddings.widths.index(width)][offsets[width] :][: field.size]
        offsets[width] += field.size

    def embed_row(fields, row):
        codes, vectors = iter(row.tolist()), []
        for field in fields:
            nonzero_codes = [code for code in (next(codes) for _ in range(field.slots)) if code]
            vectors.append(tables[field][nonzero_codes].sum(0) / max(len(nonzero_codes), 1))
        return torch.cat(vectors)

    batch = build_random_buffer().gather_batch(torch.arange(29), 4)
    inputs, _ = embeddings(batch)
    for name, fields in (
        ("request", SCHEMA.request_fields),
        ("target", SCHEMA.event_fields),
        ("events", SCHEMA.event_fields),
    ):
        expected = torch.stack([embed_row(fields, row) for row in getattr(batch, name)])
        torch.testing.assert_close(getattr(inputs, name), expected, rtol=1e-5, atol=1e-10)
    assert sum(table.numel() for table in embeddings.weights) == layout.embedding_parameters


def test_towers_return_float32_logits_without_ties_under_bf16():
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = Towers(1, 8)(torch.randn(2000, 8))
    assert logits.dtype == torch.float32
    assert len(logits.unique()) > 1990


@given(st.sampled_from(["softmax", "relu", "sigmoid"]), st.sampled_from([1, 2]), st.integers(0, 99))
def test_fused_and_absorbed_attention_match_reference(activation, heads, seed):
    torch.manual_seed(seed)
    leaves = [torch.randn(shape).double().requires_grad_() for shape in [(3, 2, 4), (3, 5, 6), (4, 6), (4, 6), (4,)]]
    query, tokens, key_weight, value_weight, bias = leaves
    mask = (torch.rand(3, 1, 5) < 0.4) & build_causal_mask(2, 5, CPU)
    key, value = tokens @ key_weight.T, tokens @ value_weight.T + bias
    expected = reference.attention(query, key, value, heads, mask, activation)
    outputs = [compute_attention(query, key, value, heads, mask, activation)]
    if activation == "softmax":
        outputs.append(compute_absorbed_attention(query, tokens, key_weight, value_weight, heads, mask, bias))
    for output in outputs:
        results = [
            (result, *torch.autograd.grad(result.sin().sum(), leaves, retain_graph=True))
            for result in (output, expected)
        ]
        torch.testing.assert_close(*results)


def test_causal_mask_aligns_queries_with_last_keys():
    assert build_causal_mask(2, 3, CPU).tolist() == [[True, True, False], [True, True, True]]
