"""A small model with dropout. Control files make its training block or fail at a chosen update."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from unirank.layers.towers import Towers
from unirank.models.base import Model, ModelSettings
from unirank.training import checkpoint


class FaultInjectionModel(Model):
    settings_type = ModelSettings

    def __init__(self, schema, settings):
        super().__init__(settings.layout(schema))
        self.dropout = nn.Dropout(0.2)
        self.towers = Towers(self.layout.tasks, self.layout.request_width + self.layout.event_width)

    def begin_update(self, update, total_updates):
        """Log `update`, then block while UPDATE.block exists, or run out of memory on the rank in UPDATE.oom."""
        if "UNIRANK_TEST_CONTROL_DIRECTORY" not in os.environ:
            return
        checkpoint.MAX_TIME_FRACTION = 1e9  # Write a checkpoint at every report, however busy the machine is.
        control_directory = Path(os.environ["UNIRANK_TEST_CONTROL_DIRECTORY"])
        rank = dist.get_rank() if dist.is_initialized() else 0
        with (control_directory / f"updates-{rank}").open("a") as update_log:
            update_log.write(f"{update}\n")
        for control_file in control_directory.glob(f"{update}.*"):
            if control_file.suffix == ".block":
                (control_directory / f"blocked-{update}-{rank}-{os.getpid()}").touch()
                while control_file.exists():
                    time.sleep(0.05)
            elif control_file.suffix == ".oom" and control_file.read_text() == str(rank):
                control_file.unlink()
                torch.empty(2**60, dtype=torch.uint8)

    def forward(self, inputs):
        return self.towers(self.dropout(torch.cat([inputs.request, inputs.target], dim=1)))
