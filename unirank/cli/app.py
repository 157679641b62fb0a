"""The command-line entry point. Commands import large libraries lazily, so that `--help` is instant."""

import atexit
import dataclasses
import gc
import os
import signal
import sys
from typing import Annotated

import typer

import unirank
from unirank.cli import options
from unirank.cli.commands import analysis, data, prediction, studies
from unirank.errors import UniRankError

app = typer.Typer(
    help="Tune and compare unified ranking models under one leak-free protocol.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


app.add_typer(studies.app)
app.add_typer(analysis.app)
app.add_typer(prediction.app)
app.add_typer(data.app)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"unirank {unirank.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command("models")
def list_models(
    model: Annotated[str | None, typer.Argument(help="List this model's settings instead.", show_default=False)] = None,
    published: Annotated[
        str, typer.Option(metavar="DATASET", help="Count for the paper's schema and settings.")
    ] = "kuairand",
    as_json: options.Json = False,
) -> None:
    """List the models with their parameters and FLOPs, or one model's settings."""
    from unirank.cli.rendering.common import build_table, print_result, render_models

    if model:
        rows = [dataclasses.asdict(setting) for setting in unirank.list_settings(model)]
        print_result(rows, [build_table(rows)], as_json)
    else:
        models = unirank.list_models(published)
        print_result(
            [dataclasses.asdict(model_info) for model_info in models], render_models(models, published), as_json
        )


@app.command("ui")
def open_ui(
    port: Annotated[int, typer.Option(min=1, max=65_535, help="The port, on 127.0.0.1.")] = 5000,
    home: options.Home = None,
    storage: options.Storage = None,
) -> None:
    """Serve the MLflow UI for your studies."""
    from unirank.cli.rendering.terminal import TerminalProgress
    from unirank.studies.store.recovery import restore_studies
    from unirank.tracking.ui import serve_ui
    from unirank.workspace.layout import Workspace

    restore_studies(workspace := Workspace.from_options(home, storage))
    serve_ui(workspace.home, port, TerminalProgress())


def _skip_final_garbage_collection() -> None:
    """Save the second that it takes at exit. Triton would then report its types as leaks, so mute native stderr."""
    gc.freeze()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(command: str | None = None) -> None:
    """Run the command line, or only `command` for a script in experiments/. A `UniRankError` exits with status 2."""
    gc.set_threshold(100_000)  # Garbage collection would take a fifth of the import time.
    atexit.register(_skip_final_garbage_collection)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up in the same way as after Ctrl-C.
    try:
        if command is None:
            app(prog_name="unirank")
        else:
            typer.main.get_group(app).commands[command]()
    except UniRankError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
