"""Exact metrics over rows that are sharded across workers.

AUC counts concordant pairs. Only the minority class is all-gathered; each worker ranks it against its local rows of
the majority class.
"""

import dataclasses
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from unirank.data.blocks import FloatArray, IntArray
from unirank.distributed import DistributedContext
from unirank.metrics.auc import (
    KEY_BITS,
    BoolArray,
    KeyArray,
    count_outranked,
    count_pairs_by_segment,
    encode_sort_keys,
    is_positive,
)
from unirank.metrics.slices import SLICES, STRATUM_COUNT

USER_GROUP_COUNT = 50  # the number of jackknife groups that users are hashed into
METRICS = ("auc", "logloss", "normalised_entropy", "user_auc", "calibration")

_BIN_COUNT = STRATUM_COUNT * USER_GROUP_COUNT  # a row's bin combines its stratum with its user group
_BIN_BITS = _BIN_COUNT.bit_length()
_ALL_STRATA = np.ones(STRATUM_COUNT, dtype=bool)
_MAX_PENDING_CHUNKS = 2


@dataclass(frozen=True)
class Metrics:
    """The metrics of one task on a set of rows. An undefined metric, such as AUC with only one class, is None."""

    rows: int
    positives: int
    auc: float | None
    logloss: float | None
    normalised_entropy: float | None  # logloss divided by that of always predicting these rows' positive rate
    user_auc: float | None  # GAUC: the mean over users with both classes, weighted by their row counts
    calibration: float | None  # the mean prediction divided by the positive rate


@dataclass(frozen=True)
class ProductionComparison:
    """The metrics of the production model and of the candidate, both on the rows that have a production score."""

    theirs: Metrics  # production
    ours: Metrics  # candidate
    unscored_rows: int


@dataclass(frozen=True)
class TaskMetrics(Metrics):
    """One task's overall metrics. The fields with defaults are filled only when a whole split is evaluated."""

    # AUC and logloss with each user group left out, so that two runs can be compared by a paired jackknife.
    leave_one_out: dict[str, list[float | None]] = field(default_factory=dict, repr=False)
    slices: dict[str, Metrics] = field(default_factory=dict)
    production: ProductionComparison | None = None

    def strip_details(self) -> "TaskMetrics":
        """Return a copy without `leave_one_out`, `slices` and `production`."""
        return dataclasses.replace(self, leave_one_out={}, slices={}, production=None)


class MetricAccumulator:
    """Accumulates one task's scores on one worker, at 8 bytes per row.

    Args:
        scale: What the scores are. Logloss, normalised entropy and calibration are None for "ranks", and for
            "probabilities" if any lies outside [0, 1].
        sliced: Whether to compute the metrics of each of `SLICES` too.
    """

    def __init__(self, scale: Literal["logits", "probabilities", "ranks"] = "logits", *, sliced: bool = False) -> None:
        self._scale = scale
        self._slices = {"all": _ALL_STRATA} | (SLICES if sliced else {})
        self._binned_keys = [np.empty(0, dtype=np.int64)]  # each row's sort key, with its bin in the low bits
        self._sums = np.zeros((4, _BIN_COUNT))  # negatives, positives, loss and predictions
        self._user_auc_sums = np.zeros((len(self._slices), 2))  # the numerator and denominator of GAUC
        self._executor = ThreadPoolExecutor(_MAX_PENDING_CHUNKS)
        self._pending: deque[Future[tuple[KeyArray, FloatArray, FloatArray]]] = deque()

    def add_rows(
        self, scores: FloatArray, labels: BoolArray, users: IntArray, groups: IntArray, strata: IntArray | int = 0
    ) -> None:
        """Add a chunk of rows, which must contain all rows of its users.

        The arrays are read in a background thread, while other tasks are added and the next block is scored, so the
        caller must not modify them.

        Args:
            scores: Each row's score, on this accumulator's scale.
            labels: Whether each row is positive.
            users: Each row's user index within the chunk, from 0.
            groups: Each row's user group, below `USER_GROUPS`.
            strata: Each row's stratum, from `assign_strata`.
        """
        if len(scores):
            self._pending.append(self._executor.submit(self._summarize_chunk, scores, labels, users, groups, strata))
            self._merge_pending(max_pending=_MAX_PENDING_CHUNKS)

    def compute_metrics(self, context: DistributedContext, *, leave_one_out: bool = False) -> TaskMetrics:
        """Return the metrics of the rows of all workers in `context`, with jackknife values if `leave_one_out`.

        This is a collective: every worker must call it.
        """
        self._merge_pending(max_pending=0)
        sums = context.all_reduce_sum(self._sums).reshape(-1, STRATUM_COUNT, USER_GROUP_COUNT)
        user_auc_sums = context.all_reduce_sum(self._user_auc_sums)
        has_probabilities = self._scale != "ranks" and bool(np.isfinite(sums).all())
        keys, bins = self._gather_sorted_keys(context, gather_positives=bool(sums[1].sum() <= sums[0].sum()))
        concordant = context.all_reduce_sum(
            np.array([count_outranked(_select_strata(strata, keys, bins))[1].sum() for strata in self._slices.values()])
        )
        slices = {
            name: _build_metrics(
                sums[:, strata].sum((1, 2)), concordant[index], user_auc_sums[index], has_probabilities
            )
            for index, (name, strata) in enumerate(self._slices.items())
        }
        jackknife = {}
        if leave_one_out:
            negatives, positives, loss, _ = sums.sum((1, 2))[:, None] - sums.sum(1)  # without each group
            removed_pairs = context.all_reduce_sum(_count_pairs_involving_groups(keys, bins % USER_GROUP_COUNT))
            jackknife["auc"] = list(map(_divide_or_none, concordant[0] - removed_pairs, negatives * positives))
            jackknife["logloss"] = list(map(_divide_or_none, loss, (negatives + positives) * has_probabilities))
        return TaskMetrics(**vars(slices.pop("all")), leave_one_out=jackknife, slices=slices)

    def _summarize_chunk(
        self, scores: FloatArray, labels: BoolArray, users: IntArray, groups: IntArray, strata: IntArray | int
    ) -> tuple[KeyArray, FloatArray, FloatArray]:
        keys, bins = encode_sort_keys(scores, labels), (groups + USER_GROUP_COUNT * strata).astype(np.int16)
        # Adjacent rows mostly share their bin, and summing each run first is far faster than a bincount of all rows.
        run_starts, sums = np.flatnonzero(np.append(True, bins[1:] != bins[:-1])), np.zeros_like(self._sums)
        terms = [~labels, labels]
        probability_terms = () if self._scale == "ranks" else self._compute_loss_and_prediction(scores, labels)
        for index, values in enumerate([*terms, *probability_terms]):
            run_sums = np.add.reduceat(values, run_starts, dtype=np.float64)
            sums[index] = np.bincount(bins[run_starts], run_sums, _BIN_COUNT)
        user_keys, user_count = np.left_shift(users, KEY_BITS, dtype=np.int64) | keys, int(users.max()) + 1
        user_auc_sums = [
            _sum_user_aucs(np.sort(_select_strata(mask, user_keys, bins)), user_count) for mask in self._slices.values()
        ]
        return keys << _BIN_BITS | bins, sums, np.array(user_auc_sums)

    def _merge_pending(self, max_pending: int) -> None:
        """Merge chunks until at most `max_pending` remain, in submission order so that rounding is deterministic."""
        while len(self._pending) > max_pending:
            binned_keys, sums, user_auc_sums = self._pending.popleft().result()
            self._binned_keys.append(binned_keys)
            self._sums += sums
            self._user_auc_sums += user_auc_sums

    @np.errstate(all="ignore")
    def _compute_loss_and_prediction(self, scores: FloatArray, labels: BoolArray) -> tuple[FloatArray, FloatArray]:
        logits = scores.astype(np.float64)
        if self._scale == "probabilities":  # NaN outside [0, 1]; clipping limits a row's loss to about 16
            epsilon = np.finfo(np.float32).eps.item()
            probabilities = np.where((logits < 0) | (logits > 1), np.nan, logits).clip(epsilon, 1 - epsilon)
            logits = np.log(probabilities / (1 - probabilities))
        predicts_positive, magnitudes = logits > 0, np.abs(logits)
        odds = np.exp(-magnitudes)  # of the less likely class, so that nothing overflows
        normalizer = 1 + odds
        loss = np.log(normalizer) + magnitudes * (predicts_positive != labels)
        return loss, np.maximum(odds, predicts_positive) / normalizer

    def _gather_sorted_keys(self, context: DistributedContext, gather_positives: bool) -> tuple[KeyArray, IntArray]:
        """Return the sorted keys and bins of all workers' rows of one class and the local rows of the other.

        Each pair of a positive and a negative is therefore counted on exactly one worker.
        """
        self._binned_keys[:] = [binned_keys := np.concatenate(self._binned_keys)]
        if context.world_size > 1:
            is_gathered = is_positive(binned_keys >> _BIN_BITS) == gather_positives
            [gathered] = context.all_gather_rows(torch.from_numpy(binned_keys[is_gathered]).to(context.device))
            binned_keys = np.concatenate([binned_keys[~is_gathered], gathered.cpu().numpy()])
        binned_keys.sort()
        return binned_keys >> _BIN_BITS, binned_keys.astype(np.int16) & (1 << _BIN_BITS) - 1


def _build_metrics(sums: FloatArray, concordant: float, user_auc_sums: FloatArray, has_probabilities: bool) -> Metrics:
    negatives, positives, loss, predicted = sums.tolist()
    row_count = negatives + positives
    entropy = -sum(count * np.log(count / row_count) for count in (negatives, positives) if count)
    return Metrics(
        rows=int(row_count),
        positives=int(positives),
        auc=_divide_or_none(concordant, negatives * positives),
        logloss=_divide_or_none(loss, row_count) if has_probabilities else None,
        normalised_entropy=_divide_or_none(loss, entropy) if has_probabilities else None,
        user_auc=_divide_or_none(*user_auc_sums),
        calibration=_divide_or_none(predicted, positives) if has_probabilities else None,
    )


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _select_strata(strata_mask: BoolArray, keys: KeyArray, bins: IntArray) -> KeyArray:
    return keys if strata_mask.all() else keys.compress(strata_mask.repeat(USER_GROUP_COUNT).take(bins))


def _sum_user_aucs(user_keys: KeyArray, user_count: int) -> tuple[float, float]:
    """Return the sum of AUC times row count over the users with both classes, and the sum of their row counts."""
    concordant, positives, negatives = count_pairs_by_segment(user_keys, user_count)
    users = np.flatnonzero(positives * negatives)
    row_counts = (positives + negatives)[users]
    return float((concordant[users] / (positives * negatives)[users] * row_counts).sum()), float(row_counts.sum())


def _count_pairs_involving_groups(keys: KeyArray, groups: IntArray) -> FloatArray:
    """Return, for each user group, the number of concordant pairs with at least one row in that group."""
    positives, concordant = count_outranked(keys)
    as_positive = np.bincount(groups[positives], concordant, USER_GROUP_COUNT)
    negatives, discordant = count_outranked(keys, by_positives=False)
    as_negative = np.bincount(groups[negatives], len(positives) - discordant, USER_GROUP_COUNT)
    group_keys = np.left_shift(groups, KEY_BITS, dtype=np.int64) | keys
    group_keys.sort()
    return as_positive + as_negative - count_pairs_by_segment(group_keys, USER_GROUP_COUNT)[0]
