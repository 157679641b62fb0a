"""UniMixer: token mixing by learned, nearly doubly stochastic matrices that sharpen as a temperature falls."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs
from unirank.layers.feed_forward import GatedFeedForward
from unirank.layers.layer import Layer
from unirank.layers.linear import Init, PerTokenLinear
from unirank.layers.memory_layout import LayerNorm
from unirank.layers.precision import disable_autocast
from unirank.layers.tokenizers import ChunkTokenizer
from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import SettingValue, setting

_PUBLISHED_SCHEDULE: dict[str, SettingValue] = {"hold_updates": 1000, "anneal_updates": 20_000}


@dataclass(frozen=True, kw_only=True)
class UniMixerSettings(ModelSettings):
    """Settings of `UniMixer`."""

    tokens: int = setting(4, "Number of tokens that request, history and target are split into", low=1, high=1024)
    bases: int = setting(4, "Number of shared basis matrices for channel mixing", low=1, high=1024)
    rank: int = setting(64, "Rank of the token mixing matrix, before Sinkhorn normalization", low=1, high=4096)
    rounds: int = setting(5, "Number of Sinkhorn iterations", low=1, high=100)
    expansion: int = setting(2, "Feed-forward hidden width, as a multiple of the token width", low=1, high=64)
    init: Init = setting("stack", "Initialization scheme of per-token and basis matrices")
    start_temperature: float = setting(1.0, "Temperature before annealing", low=1e-4, high=1e4)
    end_temperature: float = setting(0.05, "Temperature after annealing", low=1e-4, high=1e4)
    anneal_curve: Literal["linear", "cosine", "geometric"] = setting("linear", "Shape of the annealing schedule")
    hold_fraction: float = setting(0.1, "Fraction of the run before annealing starts", low=0, high=1)
    anneal_fraction: float = setting(0.8, "Fraction of the run that annealing takes", low=0, high=100)
    hold_updates: int | None = setting(None, "Updates before annealing starts, overriding hold_fraction", low=0)
    anneal_updates: int | None = setting(None, "Updates that annealing takes, overriding anneal_fraction", low=0)

    def unused(self) -> dict[str, str]:
        if self.start_temperature == self.end_temperature:
            schedule = ("anneal_curve", "hold_fraction", "anneal_fraction", "hold_updates", "anneal_updates")
            return dict.fromkeys(schedule, "start_temperature equals end_temperature")
        counts = {"hold": self.hold_updates, "anneal": self.anneal_updates}
        return {f"{phase}_fraction": f"{phase}_updates is set" for phase, count in counts.items() if count is not None}

    def compute_temperature(self, update: int, total_updates: int) -> float:
        """Return the Sinkhorn temperature at the 1-based `update` of a run with `total_updates` updates."""
        hold_updates = self.hold_fraction * total_updates if self.hold_updates is None else self.hold_updates
        anneal_updates = self.anneal_fraction * total_updates if self.anneal_updates is None else self.anneal_updates
        if anneal_updates:
            progress = min(max((update - hold_updates) / anneal_updates, 0), 1)
        else:
            progress = float(update > hold_updates)
        start, end = self.start_temperature, self.end_temperature
        if self.anneal_curve == "geometric":
            return start * (end / start) ** progress
        if self.anneal_curve == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return start + (end - start) * progress


def apply_sinkhorn(scores: Tensor, temperature: Tensor, rounds: int) -> Tensor:
    """Return exp(symmetrized `scores` / `temperature`) after `rounds` Sinkhorn iterations.

    It works in log space, so that no row underflows to zero.
    """
    log_weights = (scores + scores.mT) / (2 * temperature)
    for _ in range(rounds):
        log_weights = log_weights.log_softmax(-1).log_softmax(-2)
    return log_weights.exp()


class LearnedMixing(nn.Module):
    """Mixes each token's channels by its combination of shared bases, then the tokens by a low-rank matrix.

    [B, T, D] -> [B, T, D].
    """

    def __init__(self, settings: UniMixerSettings) -> None:
        super().__init__()
        tokens, width, rank, self.rounds = settings.tokens, settings.width, settings.rank, settings.rounds
        self.bases = PerTokenLinear(settings.bases, width, width, init=settings.init, bias=False)
        self.blend, self.left, self.right = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))
            for shape in ((tokens, settings.bases), (tokens, rank), (rank, tokens))
        )
        self.dropout = nn.Dropout(settings.dropout)
        self._cache: tuple[Tensor, tuple[Tensor, Tensor]] | None = None

    def _compute_mixing_matrices(self, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return the channel mixing matrices [T, D, D] and the token mixing matrix [T, T]."""
        with disable_autocast(temperature):
            blended = torch.tensordot(self.blend.softmax(1), self.bases.weight, dims=1)
            token_mixing = self.left @ self.right / math.sqrt(len(self.right))
            return apply_sinkhorn(blended, temperature, self.rounds), apply_sinkhorn(
                token_mixing, temperature, self.rounds
            )

    def _get_mixing_matrices(self, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixing matrices, cached in CPU inference while the weights and `temperature` are unchanged.

        There is no cache on a GPU, because comparing the weights would force a synchronization.
        """
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not temperature.is_cpu:
            return self._compute_mixing_matrices(temperature)
        state = torch.cat([tensor.flatten() for tensor in (temperature, *self.parameters())])
        cached = self._cache
        if cached is None or cached[0].dtype != state.dtype or not torch.equal(cached[0], state):
            self._cache = cached = state, self._compute_mixing_matrices(temperature)
        return cached[1]

    def forward(self, x: Tensor, temperature: Tensor) -> Tensor:
        channel_mixing, token_mixing = self._get_mixing_matrices(temperature)
        token_major = torch.bmm(x.transpose(0, 1), channel_mixing)  # [T, B, D]
        return self.dropout((token_mixing @ token_major.flatten(1)).view_as(token_major).transpose(0, 1))


class TwoStreamLayer(Layer):
    """Mixing, then a feed-forward network. Each adds to two streams [B, T, D]: post-norm `x` and pre-norm `y`."""

    def __init__(self, settings: UniMixerSettings) -> None:
        super().__init__()
        width = settings.width
        self.mixer = LearnedMixing(settings)
        self.feed_forward = GatedFeedForward(
            settings.tokens, width, settings.expansion, settings.dropout, settings.init
        )
        self.before_mixer, self.after_mixer = LayerNorm(width), LayerNorm(width)
        self.before_feed_forward, self.after_feed_forward = LayerNorm(width), LayerNorm(width)

    def forward(self, x: Tensor, y: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.mixer(x + self.before_mixer(y), temperature)
        x, y = self.after_mixer(x + residual), y + residual
        residual = self.feed_forward(x + self.before_feed_forward(y))
        return self.after_feed_forward(x + residual), y + residual


class UniMixer(Model):
    """A chunk tokenizer on [request, history, target], two-stream layers, and task towers on all tokens."""

    settings_type = UniMixerSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = Model.small_data_defaults | {
        "embedding_learning_rate": 0.003
    }
    paper_settings: ClassVar[dict[str, dict[str, SettingValue]]] = {
        "kuairand": _PUBLISHED_SCHEDULE,
        "qk-video": _PUBLISHED_SCHEDULE,
        "taac-25": _PUBLISHED_SCHEDULE | {"tokens": 128, "width": 8},
        "taobao": _PUBLISHED_SCHEDULE | {"bases": 8},
        "merrec": _PUBLISHED_SCHEDULE | {"bases": 8},
    }
    temperature: Tensor

    def __init__(self, schema: Schema, settings: UniMixerSettings) -> None:
        super().__init__(settings.layout(schema))
        layout, width, self.settings = self.layout, settings.width, settings
        feature_width = layout.request_width + (layout.length + 1) * layout.event_width
        self.tokenizer = ChunkTokenizer(settings.tokens, feature_width, width)
        self.layers = nn.ModuleList(TwoStreamLayer(settings) for _ in range(settings.depth))
        self.norm = LayerNorm(width)
        self.towers = Towers(layout.tasks, settings.tokens * width, settings.dropout)
        self.register_buffer("temperature", torch.tensor(settings.start_temperature))

    def begin_update(self, update: int, total_updates: int) -> None:
        """Set the temperature for `update` of `total_updates`."""
        self.temperature.fill_(self.settings.compute_temperature(update, total_updates))

    def forward(self, inputs: Inputs) -> Tensor:
        valid_mask = torch.arange(inputs.events.shape[0], device=inputs.events.device) > 0
        unique_inputs, repeats = inputs.distinct_windows()
        history = unique_inputs.windows(inputs.events * valid_mask[:, None]).flatten(1)  # [W, L, I] -> [W, L×I]
        x = y = self.tokenizer.forward_deduplicated(inputs.request, history, inputs.target, repeats)
        for layer in self.layers:
            x, y = layer(x, y, self.temperature)
        return self.towers((x + self.norm(y)).flatten(1))
