"""`StudyController` turns a scheduler's requests into Ray jobs, and the jobs' events into updates of the store."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace

from unirank.errors import UniRankError
from unirank.runtime.failures import Failure
from unirank.runtime.jobs import Job, evaluate_test_split
from unirank.runtime.resources import ResourceRequirements
from unirank.runtime.rpc import DriverChannel, WaitingForResources, serve_channel
from unirank.storage import StorageError
from unirank.studies.execution.callbacks import StudyCallback
from unirank.studies.execution.retry import RetryPolicy
from unirank.studies.execution.scheduler import TrialScheduler
from unirank.studies.execution.transitions import apply_event, apply_outcome, end_trial, restart_trial
from unirank.studies.plan import StudyPlan
from unirank.studies.records import Trial, TrialState
from unirank.studies.search.tuner import TrialRequest
from unirank.studies.store.trial_store import Durability, TrialStore
from unirank.training.cost import measure_cost
from unirank.training.events import CheckpointStart, Outcome, Progress, RoundEnd, Setup, TrainingEvent
from unirank.workspace.layout import Workspace

JobMessage = TrainingEvent | Outcome | Failure | WaitingForResources

_EVENT_DURABILITY = {
    Progress: Durability.MEMORY,
    Setup: Durability.MLFLOW,
    RoundEnd: Durability.MLFLOW,
    CheckpointStart: Durability.BACKUP,  # the journal and its backup must never be older than a checkpoint
}


class StudyController:
    """Runs `plan` in `workspace`. `scheduler` selects the trials, `store` saves them, and `callback` gets progress.

    It is the `JobSource` of Ray Tune. Job messages arrive on another thread, so every entry point holds one lock.
    """

    def __init__(
        self,
        plan: StudyPlan,
        scheduler: TrialScheduler,
        store: TrialStore,
        workspace: Workspace,
        callback: StudyCallback,
    ) -> None:
        self._plan, self._scheduler, self._store = plan, scheduler, store
        self._workspace, self._callback = workspace, callback
        self._retry_policy = RetryPolicy(remote_storage=not workspace.storage.local_path)
        self._rerun_queue = [trial.number for trial in store.trials if scheduler.should_rerun(trial, store.trials)]
        self._lock = threading.RLock()
        self._deadline = float("inf")
        self._is_closed = False
        self._fatal_error: BaseException | None = None
        self._is_scheduler_blocked = False  # it has no request until a trial ends
        self._pruned_numbers: set[int] = set()  # trials that ASHA has pruned
        self._active_numbers: set[int] = set()  # trials whose job has sent a message, and has not ended
        self._channel: DriverChannel

    def run(self, time_budget: float | None) -> TrialState:
        """Run the remaining trials for up to `time_budget` seconds, then evaluate any winner on the test split.

        Returns:
            The study's state: finished, interrupted, or failed if no trial gave a result.

        Raises:
            The first error that stopped the whole study, after its running trials are paused and recorded.
        """
        if time_budget:
            self._deadline = time.monotonic() + time_budget
        state: TrialState = "interrupted"
        try:
            state = self._run_study()
        except BaseException as error:
            self._fatal_error = self._fatal_error or error
        self._close(state)
        if self._fatal_error:
            raise self._fatal_error
        return state

    def get_next_job(self) -> Job | None:
        """Return the next job, or None if none can start until a running one ends."""
        with self._synchronize():
            while not (self._should_pause() or self._is_scheduler_blocked):
                if self._rerun_queue:
                    trial = self._build_rerun(self._store.get_trial(self._rerun_queue.pop(0)))
                elif request := self._request_trial():
                    trial = self._build_trial(len(self._store.trials), request)
                else:
                    self._is_scheduler_blocked = True
                    break
                if job := self._start_trial(trial):
                    return job
        return None

    def on_job_end(self, number: int) -> None:
        """Handle the end of the job of trial `number`. If it sent no outcome, the trial is retried or fails."""
        with self._synchronize():
            self._active_numbers.discard(number)
            if (trial := self._store.get_trial(number)).state == "running":
                self._handle_failure(trial)
            self._delete_unused_files()

    def should_cancel_pending_jobs(self) -> bool:
        """Return whether the study is pausing, and all its remaining jobs still wait for resources."""
        return self._should_pause() and not self._active_numbers

    def _run_study(self) -> TrialState:
        self._store.sync_tracking("running")
        has_trials = bool(self._rerun_queue or self._request_trial())
        if has_trials or self._get_untested_winner():
            # Ray Train frees the resources of a killed trial through the dashboard.
            with self._workspace.open_ray_session(dashboard=has_trials and self._plan.uses_ray_train):
                if has_trials:
                    self._run_jobs()
                if self._fatal_error:
                    return "interrupted"
                if winner := self._get_untested_winner():
                    self._evaluate_winner(winner)
        trials = self._store.trials
        if self._should_pause() and (any(trial.is_pending for trial in trials) or self._request_trial()):
            return "interrupted"
        return "finished" if self._scheduler.has_succeeded(trials) else "failed"

    def _run_jobs(self) -> None:
        from unirank.runtime.streaming import start_data_actors

        self._store.artifacts.initialize()
        start_data_actors()
        with serve_channel(self._on_job_message) as self._channel:
            # These slow imports overlap with the start of Ray's actors.
            from unirank.runtime.trainer import run_with_trainer
            from unirank.runtime.tuner import run_trials

            if not self._plan.definition.spec.is_single_run:
                run_trials(self, self._plan.placement, uses_ray_train=self._plan.uses_ray_train)
            while job := self.get_next_job():
                run_with_trainer(job)
                self.on_job_end(job.trial_number)

    def _get_untested_winner(self) -> Trial | None:
        winner = self._scheduler.select_winner(self._store.trials)
        return winner if winner and winner.weights and not winner.test else None

    def _evaluate_winner(self, winner: Trial) -> None:
        assert winner.weights
        self._callback.on_message("Evaluating the test split.")
        test = evaluate_test_split(
            winner.recipe, winner.weights, self._plan.dataset, self._plan.placement, winner.max_micro_batch_size
        )
        self._save_trial(replace(winner, test=test))

    def _close(self, state: TrialState) -> None:
        """Attempt each step even if another fails: a full disk must not leave MLflow's runs in the running state."""
        with self._synchronize():
            self._is_closed = True
        for trial in list(self._store.trials):
            if trial.state == "running":
                with self._synchronize():
                    self._save_trial(end_trial(trial, "interrupted", time.time()))
        with self._synchronize():
            self._delete_unused_files(closing=True)
        with self._synchronize():
            self._store.close_journal(state, retry=not self._fatal_error)
        with self._synchronize():
            self._store.close_tracking(state, self._callback, retry=not self._fatal_error)

    def _request_trial(self) -> TrialRequest | None:
        """Return the scheduler's next request, after recording the trials that it reuses or shares."""
        trials = self._store.trials
        if not self._rerun_queue:
            for trial in self._scheduler.reuse_trials(trials):
                self._save_trial(trial)
        request = self._scheduler.request_trial(trials)
        for trial in list(trials):
            if (variant_keys := self._scheduler.list_sharing_variants(trial)) != trial.shared_with:
                self._save_trial(replace(trial, shared_with=variant_keys))
        return request

    def _build_trial(self, number: int, request: TrialRequest) -> Trial:
        plan, recipe = self._plan, request.recipe
        mean_history_length = None
        if plan.definition.spec.is_multi_seed:
            length = recipe.build_meta_model(plan.definition.schema).layout.length
            mean_history_length = plan.history_lengths.compute_mean_length(length)
        return Trial(
            number=number,
            attempt_id=uuid.uuid4().hex,
            variant_key=request.variant_key,
            role=request.role,
            model=recipe.model,
            seed=recipe.seed,
            params=request.params,
            settings=recipe.get_settings(),
            trainer="ray-train" if plan.uses_ray_train else "actor",
            threads=plan.placement.threads,
            started_at=time.time(),
            mean_history_length=mean_history_length,
        )

    def _build_rerun(self, trial: Trial) -> Trial:
        """Return `trial` ready to run again. It keeps its history if this command started it or it has a checkpoint."""
        number = trial.number
        new_attempt = self._build_trial(number, TrialRequest(trial.variant_key, trial.role, trial.params, trial.recipe))
        keeps_history = self._retry_policy.has_failed_before(number) or self._store.artifacts.has_checkpoint(number)
        return restart_trial(trial, new_attempt) if keeps_history else new_attempt

    def _start_trial(self, trial: Trial) -> Job | None:
        """Record `trial` and return its job, or fail it and return None if it would not fit in memory."""
        recipe, dataset, artifacts = trial.recipe, self._plan.dataset, self._store.artifacts
        cost = measure_cost(recipe, dataset.manifest.schema)
        requirements = ResourceRequirements.from_cost(cost, dataset.manifest, recipe.training.batch_size)
        try:
            placement = self._plan.placement.adapt_to(requirements)
        except UniRankError as error:
            self._save_trial(end_trial(trial, "failed", time.time(), str(error).splitlines()[0]))
            return None
        weights_path = artifacts.get_weights_path(trial.number) if self._scheduler.keeps_weights else None
        self._save_trial(replace(trial, weights=weights_path, blocks=dataset.directory))
        return Job(
            trial_number=trial.number,
            recipe=recipe,
            dataset=dataset,
            placement=placement,
            channel=self._channel,
            checkpoints=artifacts.get_checkpoint_config(trial.number),
            sentinel_file=artifacts.sentinel_file,
            weights_path=weights_path,
            evaluates_test=self._scheduler.should_evaluate_test(trial),
            max_micro_batch_size=trial.max_micro_batch_size,
        )

    def _on_job_message(self, number: int, message: JobMessage) -> bool:
        """Record a message from the job of trial `number`, and return whether the job should continue."""
        with self._synchronize():
            if (trial := self._store.get_trial(number)).state == "running":
                self._active_numbers.add(number)
                return self._handle_message(trial, message)
        return False

    def _handle_message(self, trial: Trial, message: JobMessage) -> bool:
        number = trial.number
        if isinstance(message, TrainingEvent):
            trial = self._save_trial(apply_event(trial, message), _EVENT_DURABILITY[type(message)])
        match message:
            case Setup():
                self._retry_policy.record_start(number, message.steps_done)
                self._pruned_numbers.discard(number)
            case RoundEnd():
                if self._scheduler.should_stop(trial, self._store.trials):
                    self._pruned_numbers.add(number)
                return number not in self._pruned_numbers  # a pause waits for the next step, which saves a checkpoint
            case Outcome():
                self._save_trial(apply_outcome(trial, message, time.time(), is_pruned=number in self._pruned_numbers))
            case Failure():
                self._retry_policy.record_failure(number, message)
            case WaitingForResources():
                if should_pause := self._should_pause():
                    self._save_trial(end_trial(trial, "interrupted", time.time()))
                return not should_pause
        return not self._should_pause()

    def _handle_failure(self, trial: Trial) -> None:
        decision = self._retry_policy.decide_retry(trial)
        failure, artifacts = decision.failure, self._store.artifacts
        if decision.action == "halt":
            raise StorageError(failure.reason)
        if decision.action == "fail":
            if failure.cause == "corruption":
                artifacts.delete_file(artifacts.get_checkpoint_config(trial.number).file)
            self._save_trial(end_trial(trial, "failed", time.time(), " ".join(failure.reason.splitlines()[:2])))
            return
        self._save_trial(replace(trial, max_micro_batch_size=decision.max_micro_batch_size))
        self._rerun_queue.insert(0, trial.number)
        self._is_scheduler_blocked = False
        if not self._should_pause():
            self._callback.on_message(f"Trial {trial.number} {decision.explanation}.")

    def _save_trial(self, trial: Trial, durability: Durability = Durability.JOURNAL) -> Trial:
        self._is_scheduler_blocked &= trial.state == "running"
        trial = self._store.save_trial(trial, durability)
        self._callback.on_trial_update(trial)
        return trial

    def _delete_unused_files(self, *, closing: bool = False) -> None:
        if not isinstance(self._fatal_error, Exception):  # after an error, the journal may be stale
            winner, max_failed = self._scheduler.select_winner(self._store.trials), self._plan.placement.parallel
            self._store.delete_unused_files(winner, max_failed, closing=closing, retry=not self._fatal_error)

    @contextlib.contextmanager
    def _synchronize(self) -> Iterator[None]:
        """Hold the lock, and keep the first exception for `run` to raise.

        Raised inside Ray Tune or the channel's thread, it would kill running trials without a checkpoint.
        """
        with self._lock:
            try:
                yield
            except Exception as error:
                self._fatal_error = self._fatal_error or error

    def _should_pause(self) -> bool:
        return self._is_closed or bool(self._fatal_error) or time.monotonic() > self._deadline
