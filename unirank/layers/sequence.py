"""Token sequences that store shared rows once, and from which a layer can select the rows that it needs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unirank.layers.deduplication import NO_REPEATS, Repeats
from unirank.layers.embeddings import Inputs
from unirank.layers.multi_head import compute_attention
from unirank.layers.rows import gather_rows


class Span(NamedTuple):
    """The first `prefix_length` rows of a sequence, followed by its last `suffix_length` rows."""

    prefix_length: int
    suffix_length: int

    @property
    def size(self) -> int:
        """The number of rows in the span."""
        return self.prefix_length + self.suffix_length

    def clamp_length(self, row_count: int) -> "Span":
        """Return this span with its suffix shortened to fit a sequence of `row_count` rows."""
        return Span(self.prefix_length, min(self.suffix_length, row_count - self.prefix_length))

    def select_rows(self, x: Tensor) -> Tensor:
        """Return the span's rows of `x`: [B, N, ...] -> [B, size, ...]."""
        if self.size == x.shape[1]:
            return x
        suffix = x[:, -self.suffix_length :]
        return torch.cat([x[:, : self.prefix_length], suffix], dim=1) if self.prefix_length else suffix


class TokenSequence(NamedTuple):
    """B sequences of N tokens: either dense `values` [B, N, D], or unique `values` [R, D] with `indices` [B, N].

    Samples that are duplicates in `repeats` differ only in their last row. Causal attention preserves that property, so
    a layer computes only the packed rows: the first N - 1 rows of each unique sample, then the last row of every
    sample.
    """

    values: Tensor
    indices: Tensor | None = None
    repeats: Repeats = NO_REPEATS

    @classmethod
    def from_parts(
        cls, parts: Sequence[tuple[Tensor, Tensor | Repeats | None]], repeats: Repeats = NO_REPEATS
    ) -> "TokenSequence":
        """Concatenate `parts` along the sequence axis.

        Args:
            parts: Pairs of values [R, D] and their indices [B, N], of values [W, N, D] and their `Repeats`, or of
                values [B, N, D] and None.
            repeats: The samples that differ only in their last row.
        """
        tables, part_indices, offset = [], [], 0
        for values, index in parts:
            table = values.flatten(0, -2)
            if not isinstance(index, Tensor):
                row_indices = torch.arange(table.shape[0], device=table.device).view(values.shape[:2])
                index = row_indices if index is None else index.each(row_indices)
            tables.append(table)
            part_indices.append(index + offset)
            offset += table.shape[0]
        return cls(torch.cat(tables), torch.cat(part_indices, dim=1), repeats)

    @property
    def length(self) -> int:
        """N: the number of tokens per sequence."""
        return (self.values if self.indices is None else self.indices).shape[1]

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "TokenSequence":
        """Return the sequence with the row-wise `function` applied once to each stored row."""
        return self._replace(values=function(self.values))

    def select_span(self, span: Span) -> "TokenSequence":
        """Return the rows in `span`. Dropping any row repacks the values, so that it costs nothing afterwards."""
        if self.indices is None:
            return TokenSequence(span.select_rows(self.values))
        if span.size == self.length:
            return self
        selected = TokenSequence(
            self.values, span.select_rows(self.indices), self.repeats if span.size > 1 else NO_REPEATS
        )
        return selected.unpack_rows(selected.gather_packed_rows())

    def to_dense(self) -> Tensor:
        """Return all rows, [B, N, D]."""
        return self.values if self.indices is None else gather_rows(self.values, self.indices)

    def select_packed_entries(self, x: Tensor) -> Tensor:
        """Return the entries of `x` [B, N] that belong to the packed rows: [R], or `x` itself without duplicates."""
        if self.repeats.has_duplicates:
            return torch.cat([self.repeats.select_unique(x)[:, :-1].flatten(), x[:, -1]])
        return x

    def gather_packed_rows(self) -> Tensor:
        """Return the packed rows: [R, D], or [B, N, D] without duplicates."""
        return (
            self.values if self.indices is None else gather_rows(self.values, self.select_packed_entries(self.indices))
        )

    def unpack_rows(self, packed: Tensor) -> "TokenSequence":
        """Return a sequence with this one's structure and the `packed` rows as its values."""
        if self.repeats.inverse_index is None:
            return TokenSequence(packed)
        sample_count = len(self.repeats.inverse_index)
        prefix_indices, last_indices = torch.arange(len(packed), device=packed.device).split(
            [len(packed) - sample_count, sample_count]
        )
        indices = torch.cat([self.repeats.each(prefix_indices.view(-1, self.length - 1)), last_indices[:, None]], dim=1)
        return TokenSequence(packed, indices, self.repeats)

    def compute_attention(
        self, key: "TokenSequence", value: "TokenSequence", heads: int, attention_mask: Tensor
    ) -> Tensor:
        """Return the packed output of attention with `heads` heads from these queries to `key` and `value`.

        `attention_mask` [B, Q, N] must hide the last key from every query but the last.
        """
        if not self.repeats.has_duplicates:
            return compute_attention(self.to_dense(), key.to_dense(), value.to_dense(), heads, attention_mask)
        assert self.indices is not None
        prefix_output = compute_attention(
            self._gather_prefix(),
            key._gather_prefix(),
            value._gather_prefix(),
            heads,
            self.repeats.select_unique(attention_mask)[:, :-1, :-1],
        )
        last_output = compute_attention(
            gather_rows(self.values, self.indices[:, -1:]),
            key.to_dense(),
            value.to_dense(),
            heads,
            attention_mask[:, -1:],
        )
        return torch.cat([prefix_output.flatten(0, 1), last_output[:, 0]])

    def _gather_prefix(self) -> Tensor:
        assert self.indices is not None
        return gather_rows(self.values, self.repeats.select_unique(self.indices)[:, :-1])


def find_request_repeats(inputs: Inputs, dropout: float) -> Repeats:
    """Find the candidates of one request in `inputs`: samples with equal window, user and context.

    With `dropout` > 0 nothing is deduplicated, because each sample needs an independent dropout mask.
    """
    return NO_REPEATS if dropout else Repeats.from_rows(inputs.history, inputs.request)
