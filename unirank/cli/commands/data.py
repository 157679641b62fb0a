"""The commands `prepare` and `datasets`."""

import dataclasses
from typing import Annotated

import typer

import unirank
from unirank.cli import options
from unirank.cli.options import declare_option

app = typer.Typer()


@app.command("prepare")
def prepare_dataset(
    dataset: options.Dataset,
    raw: options.Raw = None,
    protocol: options.Protocol = None,
    user_fraction: options.UserFraction = 1.0,
    min_user_events: Annotated[
        int | None,
        declare_option("Rules", "Drop users with fewer events. Default: 10, or 0 for a custom log.", metavar="N"),
    ] = None,
    min_count: Annotated[
        int | None, declare_option("Rules", "Rarer values map to the OOV bucket. Default: 2.", metavar="N")
    ] = None,
    max_vocabulary: Annotated[
        int | None, declare_option("Rules", "Keep a field's N most frequent values.", metavar="N")
    ] = None,
    split_dates: Annotated[
        str | None,
        declare_option("Rules", "The first dates of validation and test. Default: 8:1:1.", metavar="DATE,DATE"),
    ] = None,
    label_window: Annotated[
        str | None, declare_option("Rules", "The attribution window of delayed labels, as in 24h.", metavar="TIME")
    ] = None,
    address: options.Address = None,
    home: options.Home = None,
    storage: options.Storage = None,
    as_json: options.Json = False,
) -> None:
    """Convert raw logs to blocks, unless they are already cached."""
    from unirank.cli.rendering.common import print_result
    from unirank.cli.rendering.data import render_prepare_result
    from unirank.cli.rendering.terminal import TerminalProgress

    with TerminalProgress() as progress:
        result = unirank.prepare(
            dataset,
            raw=raw,
            protocol=protocol,
            user_fraction=user_fraction,
            min_user_events=min_user_events,
            min_count=min_count,
            max_vocabulary=max_vocabulary,
            split_dates=split_dates.split(",") if split_dates else None,
            label_window=label_window,
            home=home,
            storage=storage,
            address=address,
            observer=progress,
        )
    print_result(result.to_dict(), render_prepare_result(result), as_json)


@app.command("datasets")
def list_datasets(as_json: options.Json = False) -> None:
    """List the built-in datasets."""
    from unirank.cli.rendering.common import build_table, print_result

    rows = [dataclasses.asdict(dataset) for dataset in unirank.list_datasets()]
    print_result(rows, [build_table(rows)], as_json)
