"""Evaluating a split, block by block."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from unirank.data.batches import Buffer, get_reading_order
from unirank.data.blocks import Block, BlockReader, FloatArray, IntArray, Manifest, get_column
from unirank.data.loader import prefetch_items
from unirank.data.sampling import shard_blocks
from unirank.data.schema import Schema, Split
from unirank.distributed import DistributedContext
from unirank.errors import UniRankError
from unirank.metrics.accumulator import USER_GROUP_COUNT, MetricAccumulator, Metrics, ProductionComparison, TaskMetrics
from unirank.metrics.slices import assign_strata
from unirank.training.ranker import Ranker

MAX_RUNG_ROWS = 1_000_000  # the validation rows that are scored at the end of a round, an early-stopping rung

Evaluation = dict[str, TaskMetrics]  # by task name


class DivergedError(UniRankError):
    """A loss or a score is not finite. All workers raise it together."""


def get_rung_blocks(manifest: Manifest) -> range:
    """Return the blocks of `manifest` to validate after each round: the first that fit `MAX_RUNG_ROWS`, at least one.

    Users are hashed into blocks, so these are a fixed random sample of the users.
    """
    cumulative_rows = np.cumsum([block.samples["valid"] for block in manifest.blocks])
    return range(max(int(cumulative_rows.searchsorted(MAX_RUNG_ROWS, "right")), 1))


def evaluate_blocks(
    ranker: Ranker,
    manifest: Manifest,
    read_blocks: BlockReader,
    split: Split,
    context: DistributedContext,
    *,
    micro_batch_size: int,
    blocks: Sequence[int] | None = None,
) -> Evaluation:
    """Score each row of a split once, and return the metrics of each task. Every worker must call this.

    Args:
        ranker: The model to evaluate.
        manifest: The dataset's manifest.
        read_blocks: The reader of the dataset's blocks.
        split: The split to evaluate.
        context: The workers, which each score a shard of the blocks.
        micro_batch_size: The rows per forward pass; see `Buffer.split_for_scoring`.
        blocks: The indices of the blocks to score. None means all, and also fills the optional `TaskMetrics` fields.

    Raises:
        DivergedError: If a score is not finite.
    """
    row_counts = [
        counts.samples[split] if blocks is None or index in blocks else 0
        for index, counts in enumerate(manifest.blocks)
    ]
    evaluator, is_finite = SplitEvaluator(manifest.schema, detailed=blocks is None), True
    for block in prefetch_items(read_blocks(shard_blocks(row_counts, context.world_size)[context.rank])):
        logits = score_block(ranker, block, split, micro_batch_size)
        is_finite &= bool(np.isfinite(logits).all())
        evaluator.add_block(block, split, logits)
    if not context.all_gather_int(is_finite).all():
        raise DivergedError(f"Some scores on the {split} split are not finite.")
    return evaluator.compute_evaluation(context)


@torch.no_grad()
def score_block(ranker: Ranker, block: Block, split: Split, micro_batch_size: int) -> FloatArray:
    """Return the rows × tasks logits of `split` in `block`, in stored order, scoring `micro_batch_size` rows at a time.

    It leaves `ranker` in evaluation mode.
    """
    ranker.eval()
    buffer, order = Buffer([block], ranker.schema, ranker.device), get_reading_order(block, ranker.schema, split)
    chunks = buffer.split_for_scoring(buffer.to_tensor(order), micro_batch_size)
    logits = torch.cat([ranker(buffer.gather_batch(rows, ranker.history_length)) for rows in chunks])
    return logits.cpu().numpy()[order.argsort(kind="stable")]


class SplitEvaluator:
    """Accumulates the unweighted metrics of each task of `schema`, on the rows where the task is defined.

    If `detailed`, it also computes slices, jackknife values and the comparison with production scores.
    """

    def __init__(self, schema: Schema, *, detailed: bool) -> None:
        self._schema, self._detailed = schema, detailed
        ranks_only = schema.sampled_negatives
        self._accumulators = [
            MetricAccumulator("ranks" if ranks_only else "logits", sliced=detailed) for _ in schema.tasks
        ]
        self._comparisons = {  # the accumulators of production and of the candidate
            task.name: (
                MetricAccumulator("ranks" if ranks_only else "probabilities"),
                MetricAccumulator("ranks" if ranks_only else "logits"),
            )
            for task in schema.tasks
            if task.production and detailed
        }

    def add_block(self, block: Block, split: Split, logits: FloatArray) -> None:
        """Add the rows of `split` in `block`, with their `logits` from `score_block`."""
        positions, event_counts = block.get_positions(split), get_column(block.users, "events")

        def get_split_column(name: str) -> IntArray:
            return get_column(block.events, name)[positions]

        user_ends = event_counts.cumsum()
        users = user_ends.searchsorted(positions, "right")
        groups = (get_column(block.users, "hash") % USER_GROUP_COUNT)[users]
        history_lengths = get_split_column("history_end") - (user_ends - event_counts)[users]
        strata = assign_strata(get_split_column("novelty"), history_lengths)
        label_masks = get_split_column("labels")
        for bit, (task, accumulator) in enumerate(zip(self._schema.tasks, self._accumulators, strict=True)):
            rows = np.flatnonzero(get_split_column("counted") >> bit & 1) if task.partial else slice(None)
            candidate_scores, labels = logits[rows, bit], (label_masks[rows] >> bit & 1).astype(bool)
            accumulator.add_rows(candidate_scores, labels, users[rows], groups[rows], strata[rows])
            if task.name in self._comparisons:
                production_scores = get_split_column(f"production:{task.name}")[rows].astype(np.float32)
                is_scored = ~np.isnan(production_scores)
                pairs = zip(self._comparisons[task.name], (production_scores, candidate_scores), strict=True)
                for comparison_accumulator, scores in pairs:
                    comparison_accumulator.add_rows(
                        scores[is_scored], labels[is_scored], users[rows][is_scored], groups[rows][is_scored]
                    )

    def compute_evaluation(self, context: DistributedContext) -> Evaluation:
        """Return the metrics over all workers of `context`, each of which must call this.

        It can be called only once, because it releases each task's accumulator as soon as possible to free memory.
        """
        evaluation = {}
        for task in self._schema.task_names:
            metrics = self._accumulators.pop(0).compute_metrics(context, leave_one_out=self._detailed)
            if task in self._comparisons:
                production, candidate = (
                    _to_base_metrics(accumulator.compute_metrics(context))
                    for accumulator in self._comparisons.pop(task)
                )
                comparison = ProductionComparison(production, candidate, unscored_rows=metrics.rows - candidate.rows)
                metrics = dataclasses.replace(metrics, production=comparison)
            evaluation[task] = metrics
        return evaluation


def _to_base_metrics(metrics: TaskMetrics) -> Metrics:
    return Metrics(*(getattr(metrics, field.name) for field in dataclasses.fields(Metrics)))
