"""The commands that analyse recorded runs: `fit`, `plan` and `report`."""

from typing import Annotated

import typer

import unirank
from unirank.cli import options
from unirank.cli.options import declare_option
from unirank.errors import UniRankError

app = typer.Typer()

StudyArgument = Annotated[str, typer.Argument(help="A study's name, or its MLflow run id.", show_default=False)]
ModelFilter = Annotated[str | None, declare_option("Study", "Only this model of the study.", metavar="NAME")]


@app.command()
def fit(
    study: Annotated[str | None, typer.Argument(help="A study from `unirank scale`.", show_default=False)] = None,
    model: ModelFilter = None,
    axis: Annotated[
        list[str] | None,
        declare_option("Study", "width, depth, length, data, joint or width+data. Repeatable.", metavar="NAME"),
    ] = None,
    task: Annotated[
        str | None, declare_option("Study", "This task, instead of the mean over tasks.", metavar="NAME")
    ] = None,
    csv: Annotated[
        str | None, declare_option("Table", "A CSV, TSV or Parquet file with a row per run.", metavar="FILE")
    ] = None,
    size: Annotated[
        str | None, declare_option("Table", "The column of sizes, such as parameters.", metavar="COL")
    ] = None,
    data: Annotated[
        str | None, declare_option("Table", "The column of samples, for a joint fit.", metavar="COL")
    ] = None,
    loss: Annotated[str | None, declare_option("Table", "The column of losses, or of AUCs.", metavar="COL")] = None,
    where: Annotated[
        list[str] | None,
        declare_option("Table", "Keep matching rows; * matches anything. Repeatable.", metavar="COL=TEXT"),
    ] = None,
    decimal: Annotated[
        str | None, declare_option("Table", "The decimal mark, if 1,234 is ambiguous.", metavar="MARK")
    ] = None,
    metric: Annotated[
        str | None, declare_option("Scaling law", "logloss, or auc to fit 1 - AUC.", metavar="NAME")
    ] = None,
    form: Annotated[
        str | None, declare_option("Scaling law", "log-linear or power. Default: by hold-out error.", metavar="NAME")
    ] = None,
    home: options.Home = None,
    storage: options.Storage = None,
    as_json: options.Json = False,
) -> None:
    """Fit scaling laws to a sweep or to any table of runs, or report why none is reliable."""
    conditions = [text.partition("=") for text in where or []]
    filters = {name.strip(): pattern.strip() for name, separator, pattern in conditions if separator}
    if len(filters) < len(conditions):
        raise UniRankError(f"--where takes COLUMN=TEXT, such as model=rankmixer, once per column, not {where}.")
    from unirank.cli.rendering.analysis import StderrCallback, render_fits
    from unirank.cli.rendering.common import print_result

    result = unirank.fit(
        study,
        csv=csv,
        size=size,
        data=data,
        loss=loss,
        where=filters,
        decimal=decimal,
        model=model,
        axes=axis,
        metric=metric,
        task=task,
        form=form,
        home=home,
        storage=storage,
        observer=StderrCallback(),
    )
    print_result(result.to_dict(), render_fits(result), as_json)


@app.command()
def plan(
    study: StudyArgument,
    budget: Annotated[
        str, declare_option("Budget", "Training FLOPs (3e15, 3PFLOPs) or device time (30m, 8h).", metavar="B")
    ],
    max_flops: Annotated[
        str | None, declare_option("Budget", "Maximum FLOPs to score a sample, such as 5M.", metavar="N")
    ] = None,
    model: ModelFilter = None,
    metric: Annotated[str | None, declare_option("Study", "logloss (the default) or auc.", metavar="NAME")] = None,
    home: options.Home = None,
    storage: options.Storage = None,
    as_json: options.Json = False,
) -> None:
    """Turn a budget into the best size, its predicted loss and the command that trains it."""
    from unirank.cli.rendering.analysis import render_plan
    from unirank.cli.rendering.common import print_result

    result = unirank.plan(study, budget, max_flops=max_flops, model=model, metric=metric, home=home, storage=storage)
    print_result(result.to_dict(), render_plan(result), as_json)


@app.command()
def report(
    study: StudyArgument,
    out: Annotated[
        str | None,
        declare_option("Records", "A directory, or one .html file. Default: HOME/reports/STUDY.", metavar="PATH"),
    ] = None,
    home: options.Home = None,
    storage: options.Storage = None,
    as_json: options.Json = False,
) -> None:
    """Write a study's report as one HTML file, with its figures and tables, from MLflow alone."""
    from unirank.cli.rendering.analysis import render_report
    from unirank.cli.rendering.common import print_result

    result = unirank.report(study, out=out, home=home, storage=storage)
    print_result(result.to_dict(), render_report(result), as_json)
