"""Tokenizers: four ways to map concatenated field embeddings [B, C] to tokens [B, T, D]."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unirank.errors import UniRankError
from unirank.layers.deduplication import Repeats
from unirank.layers.linear import PerTokenLinear
from unirank.layers.memory_layout import apply_rowwise

TokenizerKind = Literal["chunk", "auto", "field", "random"]


class Projectors(nn.Module):
    """SiLU(LN(xW + b)) with separate weights and a separate norm for each token: [B, T, C] -> [B, T, D].

    An input [B, C] is broadcast to all tokens, which is the `auto` tokenizer. With `norm_last`, here and in every
    tokenizer, the function is LN(SiLU(xW + b)).
    """

    def __init__(self, tokens: int, input_width: int, width: int, *, norm_last: bool = False) -> None:
        super().__init__()
        self.norm_last = norm_last
        self.project = PerTokenLinear(tokens, input_width, width, init="ordinary")
        self.gain = nn.Parameter(torch.ones(tokens, width))
        self.shift = nn.Parameter(torch.zeros(tokens, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize_and_activate(self.project(x))

    def normalize_and_activate(self, y: Tensor) -> Tensor:
        """Apply the norm and SiLU to the projected tokens `y`, [B, T, D]."""
        return self._normalize(F.silu(y)) if self.norm_last else F.silu(self._normalize(y))

    def _normalize(self, y: Tensor) -> Tensor:
        return apply_rowwise(lambda rows: F.layer_norm(rows, rows.shape[-1:]), y) * self.gain + self.shift


class ChunkTokenizer(nn.Module):
    """Projects each of T equal consecutive slices to a token: [B, C] -> [B, T, D]. A slice may split a field."""

    def __init__(self, tokens: int, input_width: int, width: int, *, norm_last: bool = False) -> None:
        super().__init__()
        self.shape = (tokens, math.ceil(input_width / tokens))
        self.padding = math.prod(self.shape) - input_width
        self.projectors = Projectors(*self.shape, width, norm_last=norm_last)

    def forward(self, x: Tensor) -> Tensor:
        return self.projectors(self._split_chunks(x))

    def forward_deduplicated(self, before: Tensor, shared: Tensor, after: Tensor, repeats: Repeats) -> Tensor:
        """Tokenize the concatenation of `before` [B, ...], `shared` [W, ...] and `after` [B, ...].

        `shared` has one row per group of duplicates in `repeats`, and each is projected once.
        """
        if not repeats.has_duplicates:
            return self(torch.cat([before, shared, after], dim=1))
        (tokens, chunk_width) = self.shape
        project = self.projectors.project
        shared_end = before.shape[1] + shared.shape[1]
        shared_projection = project(self._split_chunks(F.pad(shared, (before.shape[1], after.shape[1]))))
        columns = torch.arange(shared_end + after.shape[1], device=shared.device)
        columns = torch.cat([columns[: before.shape[1]], columns[shared_end:]])
        # A per-sample column has weights in the token whose chunk contains it, and zeros in the other tokens.
        weight = project.weight.flatten(0, 1)[columns, None] * F.one_hot(columns // chunk_width, tokens)[..., None]
        sample_projection = torch.cat([before, after], dim=1) @ weight.flatten(1)
        return self.projectors.normalize_and_activate(
            repeats.each(shared_projection) + sample_projection.unflatten(1, (tokens, -1))
        )

    def _split_chunks(self, x: Tensor) -> Tensor:
        return (F.pad(x, (0, self.padding)) if self.padding else x).unflatten(1, self.shape)


class RandomTokenizer(nn.Module):
    """Projects a random group of whole fields to each token: [B, C] -> [B, T, D].

    The field permutation is sampled once and saved with the weights. More `tokens` than fields raise `UniRankError`.
    """

    order: Tensor

    def __init__(self, tokens: int, field_count: int, field_width: int, width: int, *, norm_last: bool = False) -> None:
        super().__init__()
        if tokens > field_count:
            raise UniRankError(
                f"Setting 'tokens' ({tokens}) must be at most the field count ({field_count}) with tokenizer=random."
            )
        self.register_buffer("order", torch.randperm(field_count))
        fields_per_token, remainder = divmod(field_count, tokens)
        groups = [
            (count, size * field_width)
            for count, size in ((remainder, fields_per_token + 1), (tokens - remainder, fields_per_token))
            if count
        ]
        self.sizes = [count * size for count, size in groups]
        self.groups = nn.ModuleList(
            ChunkTokenizer(count, count * size, width, norm_last=norm_last) for count, size in groups
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = x.unflatten(1, (len(self.order), -1))[:, self.order].flatten(1).split(self.sizes, dim=1)
        return torch.cat([group(part) for group, part in zip(self.groups, parts, strict=True)], dim=1)


def build_tokenizer(
    kind: TokenizerKind, tokens: int, input_width: int, field_width: int, width: int, *, norm_last: bool = False
) -> tuple[nn.Module, int]:
    """Return a tokenizer of type `kind` from [B, `input_width`] to [B, T, `width`], and its token count T.

    T is `tokens`, except that the `field` tokenizer makes one token per `field_width` inputs. `Projectors` describes
    `norm_last`.
    """
    field_count = input_width // field_width
    if kind == "field":
        return ChunkTokenizer(field_count, input_width, width, norm_last=norm_last), field_count
    if kind == "random":
        return RandomTokenizer(tokens, field_count, field_width, width, norm_last=norm_last), tokens
    return (Projectors if kind == "auto" else ChunkTokenizer)(tokens, input_width, width, norm_last=norm_last), tokens


def get_unused_tokenizer_settings(kind: TokenizerKind) -> dict[str, str]:
    """Return the settings that have no effect with the tokenizer `kind`, each with the reason."""
    return {"tokens": "the field tokenizer makes one token per field"} if kind == "field" else {}
