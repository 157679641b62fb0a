"""The base classes of models and of their settings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.attention import TargetAttention
from unirank.layers.embeddings import Inputs, Layout
from unirank.settings import Settings, SettingValue, setting


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The settings that unified ranking models share, with the benchmark's defaults."""

    width: int = setting(256, "Token width", low=1, high=65_536)
    depth: int = setting(3, "Number of layers", low=1, high=256)
    length: int = setting(100, "Maximum history length, in events", low=0, high=65_536)
    embedding_width: int = setting(16, "Width of each field's embedding", low=1, high=4096)
    dropout: float = setting(0.0, "Dropout rate", low=0, high=0.99)

    def layout(self, schema: Schema) -> Layout:
        """Return the input dimensions for `schema` under these settings."""
        return Layout(schema, self.length, self.embedding_width)


class Model(nn.Module):
    """Maps embedded inputs to logits. Embeddings, losses and training are outside the model.

    A subclass is constructed as `cls(schema, settings)`, and passes the `Layout` of its inputs to this `__init__`.

    Attributes:
        version: Increment it when the same settings and seed give different losses; see `TRAINING_VERSION`.
        settings_type: The class of the `settings` argument.
        small_data_defaults: Model and training defaults that apply to small datasets.
        paper_settings: For each dataset, the published settings that differ from the defaults.
    """

    version: ClassVar[int] = 1
    settings_type: ClassVar[type[Settings]] = ModelSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = {"width": 64, "depth": 2, "length": 32}
    paper_settings: ClassVar[dict[str, dict[str, SettingValue]]] = {}

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    @classmethod
    def build(cls, schema: Schema, settings: Settings) -> "Model":
        """Construct the model for `schema` with `settings`, an instance of `settings_type`."""
        constructor: Any = cls
        return constructor(schema, settings)

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the logits [B, K] of `inputs`, in float32 or float64."""
        raise NotImplementedError

    def begin_update(self, update: int, total_updates: int) -> None:
        """Hook called before each optimizer `update`, from 1 to `total_updates`. Only state in buffers is saved."""

    def count_dead_parameters(self) -> int:
        """Return the number of the published model's parameters that can't affect a score and aren't allocated."""
        return 0

    def count_saved_macs(self) -> int:
        """Return the multiply-accumulates (MACs) per sample that this model saves over the published one.

        The count assumes a full history.
        """
        attentions = (module for module in self.modules() if isinstance(module, TargetAttention))
        return sum(attention.count_saved_macs(self.layout.length) for attention in attentions)

    @property
    def dense_parameters(self) -> int:
        """The number of allocated parameters, excluding the embedding tables."""
        return sum(parameter.numel() for parameter in self.parameters())
