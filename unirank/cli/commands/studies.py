"""The commands that run, resume and list studies. Their docstrings are their help texts."""

from typing import Annotated, Any

import typer

import unirank
from unirank.cli import options
from unirank.cli.options import add_config_options, declare_option
from unirank.display import parse_duration
from unirank.models.registry import resolve_model_name
from unirank.serialization import to_stored
from unirank.studies.config import DEFAULT_SEEDS, DEFAULT_TRIALS, list_options, list_resume_options
from unirank.studies.spec import STUDY_SPECS

app = typer.Typer()


@app.command()
@add_config_options(list_options(STUDY_SPECS["tune"]))
def tune(
    model: options.Model,
    dataset: options.Dataset,
    trials: Annotated[
        int | None, declare_option("Study", f"Default: {DEFAULT_TRIALS}, or the whole grid.", metavar="N")
    ] = None,
    search: Annotated[str, declare_option("Study", "tpe (the default), grid or random.", metavar="KIND")] = "tpe",
    space: Annotated[
        str | None, declare_option("Study", "A search space. Default: the model's.", metavar="FILE")
    ] = None,
    early_stop: Annotated[
        bool | None, declare_option("Study", "Stop weak trials (ASHA). Default: on, except in a grid.")
    ] = None,
    as_json: options.Json = False,
    **config: Any,
) -> None:
    """Search for a model's best settings. The same command again resumes."""
    resolve_model_name(model)  # a typo fails before torch is imported
    _run_study(
        "tune", as_json, model, dataset, trials=trials, search=search, space=space, early_stop=early_stop, **config
    )


@app.command()
@add_config_options(list_options(STUDY_SPECS["train"]))
def train(model: options.Model, dataset: options.Dataset, as_json: options.Json = False, **config: Any) -> None:
    """Train one model, and evaluate it on the validation and test splits."""
    resolve_model_name(model)
    _run_study("train", as_json, model, dataset, **config)


@app.command()
@add_config_options(list_options(STUDY_SPECS["scale"]))
def scale(
    dataset: options.Dataset,
    models: options.Models = None,
    positional_models: options.PositionalModels = None,
    axis: Annotated[
        list[str] | None,
        declare_option(
            "Study",
            "width, depth or length; or with sizes, as in width=32,64,128. Repeatable. Default: all.",
            metavar="AXIS",
        ),
    ] = None,
    joint: Annotated[bool, declare_option("Study", "Vary the axes together, not one at a time.", "--joint")] = False,
    ladders: Annotated[
        str | None,
        declare_option("Study", "The sizes of each axis. Default: sizes that suit the data.", metavar="FILE"),
    ] = None,
    seeds: options.Seeds = DEFAULT_SEEDS,
    as_json: options.Json = False,
    **config: Any,
) -> None:
    """Train a model at a range of sizes, and fit scaling laws."""
    models, axes = options.parse_models(models, positional_models), options.parse_axes(axis)
    _run_study("scale", as_json, models, dataset, axes=axes, joint=joint, ladders=ladders, seeds=seeds, **config)


@app.command()
@add_config_options(list_options(STUDY_SPECS["benchmark"]))
def benchmark(
    dataset: options.Dataset,
    models: options.Models = None,
    positional_models: options.PositionalModels = None,
    trials: Annotated[
        int,
        declare_option(
            "Study", f"Tuning trials of each model; 1 keeps its defaults. Default: {DEFAULT_TRIALS}.", metavar="N"
        ),
    ] = DEFAULT_TRIALS,
    space: Annotated[
        str | None, declare_option("Study", "One search space for all. Default: each model's.", metavar="FILE")
    ] = None,
    seeds: options.Seeds = DEFAULT_SEEDS,
    as_json: options.Json = False,
    **config: Any,
) -> None:
    """Rank models under one tuning budget: by default, all of them."""
    models = options.parse_models(models, positional_models)
    _run_study("benchmark", as_json, dataset, models, trials=trials, space=space, seeds=seeds, **config)


@app.command()
@add_config_options(list_options(STUDY_SPECS["handbook"]))
def handbook(
    dataset: options.Dataset,
    models: options.Models = None,
    positional_models: options.PositionalModels = None,
    ablation: Annotated[
        list[str] | None,
        declare_option(
            "Study",
            "tokenizers, activations, enhancements, optimizers, or FILE.yaml. Repeatable. Default: those four.",
            metavar="NAME",
        ),
    ] = None,
    seeds: options.Seeds = DEFAULT_SEEDS,
    as_json: options.Json = False,
    **config: Any,
) -> None:
    """Measure what each design choice changes in a base model: by default, the paper's."""
    models = options.parse_models(models, positional_models)
    _run_study("handbook", as_json, dataset, models, ablations=ablation, seeds=seeds, **config)


@app.command()
@add_config_options(list_resume_options())
def resume(
    study: Annotated[str, typer.Argument(help="A study's name (see `unirank studies`).", show_default=False)],
    trials: Annotated[int | None, declare_option("Study", "Total trials of a tune study.", metavar="N")] = None,
    seeds: Annotated[int | None, declare_option("Study", "Total final runs of each variant.", metavar="N")] = None,
    model: Annotated[
        list[str] | None,
        declare_option("Model", "Your model, if its file has moved. Repeatable.", metavar="FILE.py:Class"),
    ] = None,
    as_json: options.Json = False,
    **config: Any,
) -> None:
    """Continue a study under its recorded settings and data. An omitted option keeps its recorded value."""
    _run_study("resume", as_json, study, trials=trials, seeds=seeds, model=model, **config)


@app.command()
def studies(home: options.Home = None, storage: options.Storage = None, as_json: options.Json = False) -> None:
    """List your studies, the latest last."""
    from unirank.cli.rendering.common import print_result
    from unirank.cli.rendering.studies import render_study_list

    study_infos = unirank.list_studies(home=home, storage=storage)
    print_result(to_stored(study_infos), render_study_list(study_infos), as_json)


def _run_study(function_name: str, as_json: bool, *arguments: object, **keywords: Any) -> None:
    """Call the Python function `function_name` and print its result. Slow imports wait until the options are parsed."""
    if "settings" in keywords:
        keywords["settings"] = options.parse_assignments(keywords["settings"])
    if keywords.get("time_budget") is not None:
        keywords["time_budget"] = parse_duration(keywords["time_budget"], "--time-budget")

    from unirank.cli.rendering.common import print_result
    from unirank.cli.rendering.runs import render_run_result
    from unirank.cli.rendering.studies import render_sweep_result, render_tune_result
    from unirank.cli.rendering.terminal import TerminalProgress

    with TerminalProgress() as progress:
        result = getattr(unirank, function_name)(*arguments, **keywords, observer=progress)
    if isinstance(result, unirank.RunResult):
        output = render_run_result(result)
    elif isinstance(result, unirank.TuneResult):
        output = render_tune_result(result)
    else:
        output = render_sweep_result(result)
    print_result(result.to_dict(), output, as_json)
