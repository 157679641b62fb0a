"""The union of a batch's history windows, computed from their ends and lengths without sorting their events."""

import torch
from torch import Tensor


class WindowUnion:
    """The union of the position ranges [end - count, end) of B samples.

    An event is an index into the union. A window's rank is its index after sorting by end and then by time, so the
    windows that contain one event have consecutive ranks.

    Args:
        ends: Each window's exclusive end. A window that ends later must not have an earlier start or time.
        counts: Each window's number of events, at most `history_length`.
        history_length: The number of history slots, L.
        times: Each sample's time, which orders the windows with equal ends.

    Attributes:
        order: The sample index of each rank.
        positions: The buffer position of each event.
        first_windows: For each event, the rank of the first window that contains it.
    """

    def __init__(self, ends: Tensor, counts: Tensor, history_length: int, times: Tensor | None = None) -> None:
        self._counts, self._history_length = counts, history_length
        ends = torch.where(counts > 0, ends, 0)
        if times is None:
            self.order = ends.argsort()
        else:
            time_order = times.argsort()
            self.order = time_order[ends[time_order].argsort(stable=True)]
        ends = ends[self.order]
        # Each window adds to the union only its events after the previous window's end.
        new_event_counts = torch.minimum(counts[self.order], ends.diff(prepend=ends.new_zeros(1)))
        self._union_ends = new_event_counts.cumsum(0)
        self.first_windows = torch.repeat_interleave(new_event_counts, output_size=int(self._union_ends[-1]))
        self.positions = _arange_with_offsets(ends - self._union_ends, self.first_windows)

    def build_history(self) -> Tensor:
        """Return each sample's 1-based event indices as a B × L tensor, padded on the left with 0."""
        newest = torch.empty_like(self._union_ends).scatter_(0, self.order, self._union_ends)
        age = torch.arange(self._history_length - 1, -1, -1, device=newest.device)
        return (newest[:, None] - age).masked_fill_(age >= self._counts[:, None], 0)

    def find_last_windows(self) -> Tensor:
        """Return, for each event, the rank of the last window that contains it."""
        starts = self._union_ends - self._counts[self.order]
        return torch.repeat_interleave(starts.diff(append=self._union_ends[-1:]), output_size=len(self.positions))

    def list_later_windows(self, events: Tensor, first_ranks: Tensor, last_ranks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sorted (event, rank) pairs of `events` with each rank in (`first_ranks`, `last_ranks`]."""
        window_counts = last_ranks - first_ranks
        segments = torch.repeat_interleave(window_counts)
        return events[segments], _arange_with_offsets(last_ranks + 1 - window_counts.cumsum(0), segments)

    def find_slots(self, events: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and column in the history tensor of each of `events`, in the matching window of `ranks`."""
        return self.order[ranks], self._history_length + events - self._union_ends[ranks]


def _arange_with_offsets(offsets: Tensor, segments: Tensor) -> Tensor:
    """Return `arange(len(segments)) + offsets[segments]`."""
    return offsets.index_select(0, segments).add_(torch.arange(len(segments), device=segments.device))
