"""Logistic regression: a weight for each field value and task, and a bias. It ignores the history."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from unirank.data.schema import Schema
from unirank.layers.embeddings import Inputs, Layout
from unirank.models.base import Model
from unirank.settings import Settings, SettingValue


class LogisticRegressionSettings(Settings):
    """No settings: the schema determines the model size."""


class LogisticRegression(Model):
    """The weights are embeddings with an entry per task, so `embedding_learning_rate` trains all but the bias."""

    settings_type = LogisticRegressionSettings
    small_data_defaults: ClassVar[dict[str, SettingValue]] = {"learning_rate": 0.01, "embedding_learning_rate": 0.1}

    def __init__(self, schema: Schema, settings: LogisticRegressionSettings) -> None:
        super().__init__(Layout(schema, length=0, embedding_width=len(schema.tasks)))
        self.bias = nn.Parameter(torch.zeros(self.layout.tasks))

    def forward(self, inputs: Inputs) -> Tensor:
        # [B, fields, K]
        weights = torch.cat([inputs.request, inputs.target], dim=1).unflatten(1, (-1, self.layout.tasks))
        return weights.sum(1) + self.bias
