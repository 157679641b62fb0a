"""Progress on stderr: a live view on a terminal, or else one line per event."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from unirank.cli.rendering.common import STATE_STYLES, format_metric, format_settings
from unirank.cli.rendering.studies import format_resume_command, render_study_plan
from unirank.display import format_duration, format_size
from unirank.models.registry import get_short_name
from unirank.studies.execution.callbacks import StudyCallback

if TYPE_CHECKING:
    from unirank.studies.plan import StudyPlan
    from unirank.studies.records import Trial

_LINE_INTERVAL_SECONDS = 30  # Between progress lines, when there is no live view.
_MAX_ENDED_TRIAL_ROWS = 10  # In the live view.


class TerminalProgress(StudyCallback):
    """Prints the progress of data preparation and of a study. As a context manager, it also runs the live view."""

    def __init__(self) -> None:
        # Bind the stream now, because sys.stderr is redirected to the log file while Ray runs.
        self.console = Console(file=sys.stderr, highlight=False, markup=False, emoji=False)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[amount]}"))
        self._progress_bars = Progress(*columns, TimeRemainingColumn(compact=True), console=self.console)
        self._stage_task_ids: dict[str, TaskID] = {}
        self._plan: StudyPlan | None = None
        self._trials: dict[int, Trial] = {}
        self._started_at = self._last_line_at = time.time()
        self._live = Live(
            console=self.console,
            get_renderable=self._render_live_view,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> TerminalProgress:
        if self.console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        self._live.stop()
        if exception_type is not KeyboardInterrupt:
            return
        if self._plan:
            self.on_message(f"Interrupted. Resume the study:\n  {format_resume_command(self._plan)}")
        else:
            self.on_message("Interrupted. The same command, without --fresh, reuses the completed work.")

    def on_message(self, text: str) -> None:
        """Print `text`."""
        self.console.print(text, soft_wrap=True)

    def on_progress(self, stage: str, done: int, total: int, *, in_bytes: bool = False) -> None:
        """Set the progress bar of `stage` to `done` of `total` units, which are bytes if `in_bytes`."""
        amount = f"{format_size(done)} of {format_size(total)}" if in_bytes else f"{done} of {total}"
        if stage not in self._stage_task_ids:
            self._stage_task_ids[stage] = self._progress_bars.add_task(stage, amount=amount)
        task_id = self._stage_task_ids[stage]
        self._progress_bars.update(task_id, completed=done, total=total, amount=amount, visible=done < total)
        self._print_throttled(f"{stage}: {amount}")

    def on_study_planned(self, plan: StudyPlan, trials: Mapping[int, Trial]) -> None:
        """Print `plan`, and switch the live view to the study, starting from its existing `trials`."""
        self.console.print(render_study_plan(plan, trials))
        self._trials = {number: trial for number, trial in trials.items() if trial.is_terminal}
        self._plan, self._started_at = plan, time.time()

    def on_trial_update(self, trial: Trial) -> None:
        """Update the row of `trial`. When it ends, print a line if it has an error or there is no live view."""
        previous = self._trials.get(trial.number)
        self._trials = self._trials | {trial.number: trial}  # Copy, because the live view reads it on another thread.
        percentage = f"{_compute_epoch_fraction(trial):.0%}"
        if trial.state == "running":
            if trial.progress:
                self._print_throttled(f"Trial {trial.number}: {percentage}, {_format_speed(trial)}")
        elif (not previous or previous.state != trial.state) and (trial.error or not self.console.is_terminal):
            params = format_settings(trial.params) if trial.role == "tuning" else ""
            description = " ".join(filter(None, [self._describe_variant(trial), params])) or "defaults"
            outcome = trial.error or self._format_objective(trial)
            self.on_message(f"Trial {trial.number} {trial.state} at {percentage}: {outcome}  ({description})")
            self._last_line_at = time.time()

    def _print_throttled(self, text: str) -> None:
        if not self.console.is_terminal and time.time() - self._last_line_at > _LINE_INTERVAL_SECONDS:
            self._last_line_at = time.time()
            self.on_message(text)

    def _describe_variant(self, trial: Trial) -> str:
        """Return the model, variant and seed of a trial in a multi-seed study, or else an empty string."""
        if not self._plan or not self._plan.definition.spec.is_multi_seed:
            return ""
        labels = [f"{label.group} {label.label}" for label in self._plan.definition.get_labels(trial)[:1]]
        role = f"seed {trial.seed}" if trial.role == "final" else "tuning"
        return ", ".join([get_short_name(trial.model), *labels, role])

    def _format_objective(self, trial: Trial) -> str:
        value = self._plan.definition.objective.compute_value(trial.latest_metrics) if self._plan else None
        return format_metric(value)

    def _render_live_view(self) -> RenderableType:
        plan, trials = self._plan, list(self._trials.values())
        if plan is None:
            return self._progress_bars
        running_trials = [trial for trial in trials if trial.state == "running"]
        ended_trials = [trial for trial in trials if trial.state != "running"]
        searched_names = [] if plan.definition.spec.is_multi_seed else plan.first_variant_plan.variant.space.names
        if searched_names:
            compute_sort_key = plan.definition.objective.compute_sort_key
            ended_trials.sort(key=lambda trial: (trial.state == "finished", compute_sort_key(trial.latest_metrics)))
        table = Table("trial", "state", "epoch", "objective", "speed", "settings", box=None, header_style="dim")
        for column in table.columns[:-1]:
            column.no_wrap = True
        for trial in running_trials + ended_trials[::-1][:_MAX_ENDED_TRIAL_ROWS]:
            fraction = _compute_epoch_fraction(trial)
            searched_values = ", ".join(str(trial.settings.get(name, "-")) for name in searched_names)
            table.add_row(
                str(trial.number),
                Text(trial.state if trial.setup or trial.ended_at else "starting", STATE_STYLES[trial.state]),
                ProgressBar(1, fraction, width=10) if trial.state == "running" else f"{fraction:.0%}",
                self._format_objective(trial),
                _format_speed(trial),
                Text(searched_values or self._describe_variant(trial), no_wrap=True),
            )
        table.columns[-1].header = Text(", ".join(searched_names) or "settings", no_wrap=True)
        return Group(Text(), table, Text(), Text(self._format_status(plan, running_trials, ended_trials)))

    def _format_status(self, plan: StudyPlan, running_trials: list[Trial], ended_trials: list[Trial]) -> str:
        elapsed_seconds = time.time() - self._started_at
        total_count = max(plan.trials, len(running_trials) + len(ended_trials))
        running_epochs = sum(map(_compute_epoch_fraction, running_trials))
        completed_count = running_epochs + sum(trial.started_at >= self._started_at for trial in ended_trials)
        # A search's trials have similar costs, so extrapolate. In a multi-seed study the plan knows each one's cost.
        if completed_count > 0.05 and not plan.definition.spec.is_multi_seed:
            remaining_count = max(total_count - len(ended_trials) - running_epochs, 0)
            remaining_seconds = elapsed_seconds / completed_count * remaining_count
        else:
            remaining_seconds = plan.estimate_remaining_seconds(ended_trials, elapsed_seconds)
        return (
            f"{len(ended_trials)} of {total_count} done in {format_duration(elapsed_seconds)}; "
            f"about {format_duration(remaining_seconds)} left."
        )


def _compute_epoch_fraction(trial: Trial) -> float:
    return trial.progress.step / trial.setup.steps if trial.progress and trial.setup else 0.0


def _format_speed(trial: Trial) -> str:
    if not trial.progress or not trial.progress.step:
        return ""
    latest, first = trial.progress, trial.curve[0] if trial.curve else trial.progress
    if trial.state != "running":
        return f"{latest.samples_per_second:,.0f}/s"
    if latest.step == first.step:
        return "warming up"  # The first step waits for its blocks, and for any compilation.
    samples_per_second = (latest.samples - first.samples) / (latest.seconds - first.seconds)
    remaining_samples = latest.samples * (1 / _compute_epoch_fraction(trial) - 1)
    return f"{samples_per_second:,.0f}/s, {format_duration(remaining_samples / samples_per_second)} left"
