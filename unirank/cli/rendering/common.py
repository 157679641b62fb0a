"""The tables and formatters that several commands use."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from unirank.data.schema import SPLITS

if TYPE_CHECKING:
    from unirank.api.listings import ModelInfo
    from unirank.data.blocks import Manifest

STATE_STYLES = {
    "running": "cyan",
    "finished": "green",
    "stopped": "dim",
    "interrupted": "yellow",
    "diverged": "red",
    "failed": "red",
}


def print_result(data: object, renderables: Iterable[RenderableType], as_json: bool) -> None:
    """Print `renderables` to stdout. With `as_json`, print them to stderr, and `data` as JSON to stdout."""
    console = Console(stderr=as_json, highlight=False, markup=False, emoji=False)
    for renderable in renderables:
        # Insert no line breaks into text, so that a printed command can be copied.
        console.print(renderable, soft_wrap=isinstance(renderable, str | Text))
    if as_json:
        print(json.dumps(data, indent=2, allow_nan=False))


def format_metric(value: float | None) -> str:
    """Return `value` with four decimals, or "-" for None."""
    return "-" if value is None else f"{value:.4f}"


def build_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Return a table of `rows`, with the keys of the first row as headers. Integers are right-aligned."""
    table = Table(box=None, header_style="bold", pad_edge=False)
    for name, value in rows[0].items():
        table.add_column(name, justify="right" if type(value) is int else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{value:,}" if type(value) is int else str(value) for value in row.values()))
    return table


def render_models(models: Sequence[ModelInfo], dataset: str) -> Iterator[RenderableType]:
    """Yield the parameter counts and FLOPs of `models` on the paper's schema of `dataset`."""
    yield build_table(
        [
            {
                "model": model.name,
                "dense": model.dense_parameters,
                "nominal": model.nominal_dense_parameters,
                "embedding": model.embedding_parameters,
                "FLOPs": model.flops,
                "nominal FLOPs": model.nominal_flops,
            }
            for model in models
        ]
    )
    yield f"\nFor the paper's {dataset} schema and settings. FLOPs are of one forward pass with a full history."
    yield "Nominal counts include the unused parameters, and the FLOPs that exact optimizations avoid."


def format_dataset_summary(manifest: Manifest) -> str:
    """Return the name, protocol and split sizes in `manifest` as one line."""
    samples = " / ".join(f"{manifest.samples(split):,}" for split in SPLITS)
    simulated = " (simulated)" if manifest.simulated else ""
    fraction = manifest.facts.get("user_fraction", 1)
    user_subset = f", {fraction:.3g} of the users" if fraction < 1 else ""
    negatives = ", with sampled negatives" if manifest.schema.sampled_negatives else ""
    return f"{manifest.name}{simulated}, {manifest.protocol} protocol{user_subset}, {samples} samples{negatives}"


def format_settings(settings: Mapping[str, object]) -> str:
    """Return `settings` as space-separated NAME=VALUE pairs."""
    return " ".join(f"{name}={value}" for name, value in settings.items())


def build_key_value_table(entries: Mapping[str, str]) -> Table:
    """Return a two-column table of the labels and values in `entries`."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in entries.items():
        table.add_row(label, Text(text))
    return table
