"""A small model that fails on request."""

import os
from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist

from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.settings import setting


@dataclass(frozen=True, kw_only=True)
class FaultySettings(ModelSettings):
    fault: Literal["absent", "raise", "nan", "exit", "second_worker"] = setting("absent", "The fault to inject")


class FaultyModel(Model):
    settings_type = FaultySettings

    def __init__(self, schema, settings):
        super().__init__(settings.layout(schema))
        self.fault = settings.fault
        self.towers = Towers(self.layout.tasks, self.layout.request_width + self.layout.event_width)

    def begin_update(self, update, updates):
        if update == 3:
            if self.fault == "raise" or (self.fault == "second_worker" and dist.get_rank() == 1):
                raise RuntimeError("injected fault")
            if self.fault == "nan":
                self.towers.last.bias.data.fill_(torch.nan)
            if self.fault == "exit":
                os._exit(1)

    def forward(self, inputs):
        return self.towers(torch.cat([inputs.request, inputs.target], dim=1))
