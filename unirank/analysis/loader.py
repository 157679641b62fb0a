"""Loads a study from its MLflow records, as the inputs of the analyses."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from unirank.analysis.comparison import VariantLabel
from unirank.analysis.metadata import StudyMetadata
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.models.registry import get_short_name
from unirank.tracking import frames
from unirank.tracking.reader import RunReader, StoredRun
from unirank.tracking.schema import DEFINITION_ARTIFACT, decode_tags


@dataclass(frozen=True)
class StoredStudy:
    """The parent run and the trial runs of a study. Artifacts and metric histories are read on demand."""

    reader: RunReader
    parent: StoredRun
    trials: list[StoredRun]

    @classmethod
    def from_parent(cls, reader: RunReader, parent: StoredRun, *, is_multi_seed: bool) -> StoredStudy:
        """Read the trials of the study whose parent run is `parent`.

        Raises:
            UniRankError: If no run has finished. With `is_multi_seed`, only final runs count.
        """
        trials = reader.list_trials(parent)
        if not any(
            frames.is_finished_final(run) if is_multi_seed else run.tags["state"] == "finished" for run in trials
        ):
            raise UniRankError(
                f"Study '{parent.tags['study']}' has no finished {'final ' if is_multi_seed else ''}run."
                "\nRun `unirank resume`."
            )
        return cls(reader, parent, trials)

    @cached_property
    def tags(self) -> dict[str, Any]:
        """The decoded tags of the parent run."""
        return decode_tags(self.parent.tags)

    @cached_property
    def metadata(self) -> StudyMetadata:
        """The study's name, state, data and objective."""
        tags = self.tags
        return StudyMetadata(
            **{key: tags[key] for key in ("study", "kind", "state", "dataset", "protocol", "fingerprint", "simulated")},
            metric=tags["objective_metric"],
            objective_tasks=tuple(tags["objective_tasks"]),
            tasks=tuple(tags["tasks"]),
            preset=tags.get("preset"),
        )

    @cached_property
    def definition(self) -> dict[str, Any]:
        """The study's definition, under its stored keys."""
        return self.reader.read_json_artifact(self.parent, DEFINITION_ARTIFACT)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row per trial."""
        return frames.build_run_frame(self.trials)

    @property
    def models(self) -> list[str]:
        """The short name of each variant's model, including variants without a run."""
        return [get_short_name(variant["model"]) for variant in self.definition["arms"]]

    @property
    def variant_labels(self) -> list[VariantLabel]:
        """The label of each variant in each ablation."""
        models = {variant["key"]: get_short_name(variant["model"]) for variant in self.definition["arms"]}
        return [
            VariantLabel(label["group"], models[label["arm"]], label["label"], label["base"])
            for label in self.definition["cells"]
        ]

    def load_comparison_runs(self) -> pd.DataFrame:
        """Return `runs` with a `leave_one_out` column, which significance tests need."""
        return self.runs.assign(leave_one_out=frames.load_leave_one_out(self.reader, self.trials))

    def load_rounds(self, model: str | None = None) -> pd.DataFrame:
        """Return a row per finished final run, axis and round, of `model` or else of all models.

        Raises:
            UniRankError: If `model` has no finished final run in this study.
        """
        models = dict.fromkeys(run.tags["model"] for run in self.trials if frames.is_finished_final(run))
        if model is not None and model not in models:
            raise build_unknown_name_error("model of this study", model, models)
        return frames.load_round_frame(self.reader, [run for run in self.trials if model in (None, run.tags["model"])])
