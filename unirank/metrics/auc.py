"""Counting concordant pairs, in which a positive scores higher than a negative, as AUC does. A tie counts half.

A row's int64 sort key holds its label in the lowest bit, its score in the next 32, and its segment, if any, above.
"""

import numpy as np
import numpy.typing as npt

from unirank.data.blocks import FloatArray, IntArray

KeyArray = npt.NDArray[np.int64]
BoolArray = npt.NDArray[np.bool_]
KEY_BITS = 33  # of the label and the score


def encode_sort_keys(scores: FloatArray, labels: BoolArray) -> KeyArray:
    """Return keys that sort and tie like `scores` in float32, with `labels` in the lowest bit."""
    bits = np.add(scores, 0, dtype=np.float32).view(np.int32)  # adding zero turns -0.0 into 0.0
    keys = (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32).astype(np.int64)
    keys <<= 1
    keys |= labels
    return keys


def is_positive(keys: KeyArray) -> BoolArray:
    """Return the label bit of each of `keys`."""
    return (keys.astype(np.uint8) & 1).view(bool)


def count_outranked(keys: KeyArray, *, by_positives: bool = True) -> tuple[IntArray, FloatArray]:
    """Return the indices of one class's rows in the sorted `keys`, and how many rows of the other each outranks.

    The class is the positives if `by_positives`, and otherwise the negatives.
    """
    indices = np.flatnonzero(is_positive(keys) == by_positives)
    counts = np.arange(len(indices), dtype=np.float64)
    np.subtract(indices, counts, out=counts)
    # Negatives sort first among equal scores, so a tied pair has counted 1 for its positive and 0 for its negative.
    tie_boundaries = np.flatnonzero(keys[1:] ^ keys[:-1] == 1) + 1
    tied_negatives = _measure_run_lengths(keys, tie_boundaries - 1, -1)
    tied_positives = _measure_run_lengths(keys, tie_boundaries, 1)
    lengths, corrections = (
        (tied_positives, tied_negatives / -2) if by_positives else (tied_negatives, tied_positives / 2)
    )
    starts = indices.searchsorted(tie_boundaries if by_positives else tie_boundaries - tied_negatives)
    tied_rows = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
    counts[tied_rows] += np.repeat(corrections, lengths)
    return indices, counts


def count_pairs_by_segment(keys: KeyArray, segment_count: int) -> tuple[FloatArray, IntArray, IntArray]:
    """Return the concordant pairs, positives and negatives of each of `segment_count` segments of the sorted `keys`."""
    positive_indices, counts = count_outranked(keys)
    bounds = keys.searchsorted(np.arange(segment_count + 1, dtype=np.int64) << KEY_BITS)
    positive_bounds = positive_indices.searchsorted(bounds)
    positives, negative_bounds = np.diff(positive_bounds), bounds - positive_bounds
    totals, nonempty = np.zeros(segment_count), np.flatnonzero(positives)
    totals[nonempty] = np.add.reduceat(counts, positive_bounds[nonempty])
    return totals - positives * negative_bounds[:-1], positives, np.diff(negative_bounds)


def _measure_run_lengths(keys: KeyArray, starts: IntArray, direction: int) -> IntArray:
    """Return the number of equal `keys` from each of `starts` in `direction`, searching only where it exceeds 1."""
    lengths, values = np.ones_like(starts), keys[starts]
    repeated = np.flatnonzero(keys.take(starts + direction, mode="clip") == values)
    if direction > 0:
        lengths[repeated] = keys.searchsorted(values[repeated], "right") - starts[repeated]
    else:
        lengths[repeated] = starts[repeated] + 1 - keys.searchsorted(values[repeated])
    return lengths
