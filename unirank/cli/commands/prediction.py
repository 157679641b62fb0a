"""The command `predict`."""

from typing import Annotated

import typer

import unirank
from unirank.cli import options
from unirank.cli.options import declare_option

app = typer.Typer()


@app.command("predict")
def predict_scores(
    run_id: Annotated[str, typer.Argument(help="An MLflow run, or a study to use its best trial.", show_default=False)],
    events: Annotated[str, declare_option("Rows", "The rows to score, in the log's own format.", metavar="FILE")],
    out: Annotated[
        str, declare_option("Rows", "A .csv, .tsv or .parquet file for the rows and their scores.", metavar="FILE")
    ],
    history: Annotated[
        str | None, declare_option("Rows", "Earlier events. Default: those of the training data.", metavar="LOG")
    ] = None,
    score_prefix: Annotated[
        str, declare_option("Rows", "The prefix of the score columns' names.", metavar="TEXT")
    ] = "score_",
    model: Annotated[
        str | None, declare_option("Model", "The class of a custom model.", metavar="FILE.py:Class")
    ] = None,
    device: options.Device = "auto",
    home: options.Home = None,
    storage: options.Storage = None,
    as_json: options.Json = False,
) -> None:
    """Score raw rows with a trained model."""
    from unirank.cli.rendering.common import print_result

    result = unirank.predict(
        run_id,
        events,
        out,
        history=history,
        score_prefix=score_prefix,
        model=model,
        device=device,
        home=home,
        storage=storage,
    )
    print_result(result.to_dict(), [f"Scored {result.rows:,} rows into {result.path}."], as_json)
