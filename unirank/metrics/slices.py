"""The slices of rows that metrics are reported for.

A row's stratum combines its history length bucket with its novelty bits. The strata are disjoint, and a slice is a
boolean mask over them.
"""

import numpy as np

from unirank.data.blocks import NEW_ITEM, NEW_USER, IntArray

_MIN_HISTORY_LENGTHS = {"history_0": 0, "history_1_9": 1, "history_10_99": 10, "history_100_plus": 100}
_NOVELTY_COUNT = 1 + (NEW_USER | NEW_ITEM)
STRATUM_COUNT = len(_MIN_HISTORY_LENGTHS) * _NOVELTY_COUNT

_history_bucket, _novelty = np.divmod(np.arange(STRATUM_COUNT), _NOVELTY_COUNT)
SLICES = {
    "new_user": _novelty & NEW_USER > 0,
    "returning_user": _novelty & NEW_USER == 0,
    "new_item": _novelty & NEW_ITEM > 0,
    "known_item": _novelty & NEW_ITEM == 0,
    **{name: _history_bucket == index for index, name in enumerate(_MIN_HISTORY_LENGTHS)},
}


def assign_strata(novelty: IntArray, history_length: IntArray) -> IntArray:
    """Return each row's stratum, from its `novelty` bits and its `history_length` before truncation."""
    return (np.digitize(history_length, list(_MIN_HISTORY_LENGTHS.values())) - 1) * _NOVELTY_COUNT + novelty
