"""The value that a search optimizes: one validation metric, averaged over tasks."""

import statistics
from dataclasses import dataclass

from unirank.data.blocks import Manifest
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.metrics.registry import OBJECTIVE_SIGNS
from unirank.training.evaluation import Evaluation

MIN_CLASS_ROWS = 100  # with fewer validation rows in a class, a task's metric is mostly noise
_RANK_METRICS = ("auc", "user_auc")  # these need no calibrated probabilities


@dataclass(frozen=True)
class Objective:
    """The mean of `metric` over `tasks`, on the validation split."""

    metric: str
    tasks: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, manifest: Manifest) -> Objective:
        """Parse `text`: `METRIC` for a mean over the frequent tasks, `TASK` for its AUC, or `TASK.METRIC`.

        Raises `UniRankError` if a name is unknown, or the metric is undefined on the dataset of `manifest`.
        """
        row_counts = manifest.count_task_rows("valid")
        minority_counts = {
            task: min(positive_count, row_counts[task] - positive_count)
            for task, positive_count in manifest.count_positives("valid").items()
        }
        task, _, metric = (text, "", "auc") if text in minority_counts else text.rpartition(".")
        if metric not in OBJECTIVE_SIGNS:
            raise build_unknown_name_error("objective", metric, [*OBJECTIVE_SIGNS, *([] if task else minority_counts)])
        if manifest.schema.sampled_negatives and metric not in _RANK_METRICS:
            raise UniRankError(f"--objective {metric} is undefined with sampled negatives.\nUse auc or user_auc.")
        if task and task not in minority_counts:
            raise build_unknown_name_error("task", task, minority_counts)
        two_class_tasks = [name for name in ([task] if task else minority_counts) if minority_counts[name]]
        if not two_class_tasks:
            subject = f"'{task}' does not have" if task else "No task has"
            raise UniRankError(
                f"{subject} both classes among the {manifest.samples('valid'):,} validation rows, "
                "so runs can't be compared."
            )
        frequent_tasks = [name for name in two_class_tasks if minority_counts[name] >= MIN_CLASS_ROWS]
        return cls(metric, tuple(frequent_tasks or two_class_tasks))

    def __str__(self) -> str:
        return f"{'mean ' if len(self.tasks) > 1 else ''}validation {self.metric} of {', '.join(self.tasks)}"

    def compute_value(self, evaluation: Evaluation | None) -> float | None:
        """Return the objective in `evaluation`, or None if the metric is undefined for all tasks."""
        values = [getattr(evaluation[task], self.metric) for task in self.tasks] if evaluation else []
        defined_values = [value for value in values if value is not None]
        return statistics.fmean(defined_values) if defined_values else None

    def compute_signed_value(self, evaluation: Evaluation | None) -> float | None:
        """Return the objective in `evaluation`, signed so that higher is better, or None."""
        value = self.compute_value(evaluation)
        return None if value is None else OBJECTIVE_SIGNS[self.metric] * value

    def compute_sort_key(self, evaluation: Evaluation | None) -> float:
        """Return the signed objective in `evaluation`, or minus infinity if it is undefined."""
        signed_value = self.compute_signed_value(evaluation)
        return float("-inf") if signed_value is None else signed_value
