"""`fit`, `compare`, `report` and `scaling_runs`. They read only MLflow, and need neither the data nor Ray."""

import pkgutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from unirank.analysis.loader import StoredStudy
from unirank.analysis.scaling.curves import Form
from unirank.analysis.scaling.fitting import AXES, LOSS_NAMES, fit_scaling_laws, parse_loss_metric
from unirank.api.csv_fit import fit_csv
from unirank.api.study_loading import SCALING_KINDS, load_study, open_reader
from unirank.display import ProgressCallback
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.reporting.conclusions import format_scaling_conclusion, format_table_conclusion
from unirank.reporting.document import ReportContent
from unirank.reporting.formatting import build_file_name
from unirank.reporting.report import Report, build_details
from unirank.reporting.results import ComparisonResult, FitResult
from unirank.storage import Location, PathOrUri, wrap_storage_errors
from unirank.studies.spec import STUDY_SPECS, get_study_spec
from unirank.tracking import frames
from unirank.workspace.layout import Workspace, resolve_local_path

_FORMS: dict[str, Form] = {"log-linear": "log-linear", "power": "power", "joint": "power"}
_COMPARISON_BUILDERS = {kind: spec.comparison_builder for kind, spec in STUDY_SPECS.items() if spec.comparison_builder}


def scaling_runs(
    study: str | None = None, *, home: PathOrUri | None = None, storage: PathOrUri | None = None
) -> pd.DataFrame:
    """Return the measurements of a sweep: a row per finished final run, round, and axis that the run lies on.

    The columns `auc` and `logloss` are validation means over the objective's tasks. `TASK/auc` and `TASK/logloss`
    hold each task's value.

    Args:
        study: The name or MLflow run id of a `scale` study. By default, all `scale` studies.
        home: The home directory that the study ran with.
        storage: The storage that the study ran with.

    Raises:
        UniRankError: If `study` is unknown, is of another type or has no finished final run.
    """
    workspace = Workspace.from_options(home, storage)
    if study is not None:
        return load_study(study, workspace, SCALING_KINDS).load_rounds()
    reader = open_reader(workspace)
    parents = [parent for parent in reader.list_studies() if parent.tags["kind"] in SCALING_KINDS]
    return frames.load_round_frame(reader, [run for parent in parents for run in reader.list_trials(parent)])


def fit(
    study: str | None = None,
    *,
    csv: PathOrUri | None = None,
    size: str | None = None,
    data: str | None = None,
    loss: str | None = None,
    where: Mapping[str, object] | None = None,
    decimal: str | None = None,
    model: str | None = None,
    axes: str | Sequence[str] | None = None,
    metric: str | None = None,
    task: str | None = None,
    form: str | None = None,
    home: PathOrUri | None = None,
    storage: PathOrUri | None = None,
    observer: ProgressCallback | None = None,
) -> FitResult:
    """Fit the scaling laws of a `scale` study, or one scaling law to the columns of a table.

    Args:
        study: The name or MLflow run id of a `scale` study. Pass either this or `csv`.
        csv: A CSV, TSV or Parquet file with a row per run.
        size: The column of `csv` that holds model sizes. Required with `csv`.
        data: The column of `csv` that holds sample counts, for a joint scaling law.
        loss: The column of `csv` that holds losses or AUCs. Required with `csv`.
        where: Case-insensitive glob patterns by column. Only the rows of `csv` that match all are fitted.
        decimal: The decimal mark of `csv`, "." or ",", if it is ambiguous.
        model: Fit only this model of `study`.
        axes: Fit only these axes of `study`.
        metric: "logloss", or "auc" to fit 1 − AUC. By default both for a study, and inferred from `loss` for a table.
        task: Fit only this task of `study`. By default, the mean over the objective's tasks and each task.
        form: "log-linear", "power" or "joint". By default, hold-out validation selects the form.
        home: The home directory that the study ran with.
        storage: The storage that the study ran with.
        observer: Receives a message if rows of `csv` are skipped.

    Returns:
        The fits and their conclusion. A fit that the data does not support has `law.reliable` false, and a reason.

    Raises:
        UniRankError: If an argument is invalid or does not apply to the input, or the input has no usable runs.
    """
    if form not in (None, *_FORMS):
        raise build_unknown_name_error("form", form, _FORMS)
    curve_form, metric = _FORMS[form] if form else None, parse_loss_metric(metric)
    if (study is None) == (csv is None):
        raise UniRankError("Pass either a study's name, or --csv FILE with --size COLUMN and --loss COLUMN.")
    if csv is None:
        _reject_options({"size": size, "data": data, "loss": loss, "where": where}, "--csv, not to a study")
        axes = [axes] if isinstance(axes, str) else axes or AXES
        if unknown_axes := [axis for axis in axes if axis not in AXES]:
            raise build_unknown_name_error("axis", unknown_axes[0], AXES)
        stored_study = load_study(str(study), Workspace.from_options(home, storage), SCALING_KINDS)
        return _fit_study(stored_study, model, axes, metric, task, curve_form)
    _reject_options({"model": model, "axis": axes, "task": task}, "a study, not to --csv")
    if not size or not loss:
        raise UniRankError("--csv requires --size COLUMN and --loss COLUMN.")
    table_fit = fit_csv(csv, size, loss, data, where or {}, metric, curve_form, decimal, observer or ProgressCallback())
    return FitResult(format_table_conclusion(table_fit), (table_fit,))


def compare(study: str, *, home: PathOrUri | None = None, storage: PathOrUri | None = None) -> ComparisonResult:
    """Return the leaderboard of a `benchmark` study, or each variant's difference from its base in a `handbook` study.

    Args:
        study: The study's name or MLflow run id.
        home: The home directory that the study ran with.
        storage: The storage that the study ran with.

    Raises:
        UniRankError: If `study` is unknown, is of another type or has no finished final run.
    """
    stored_study = load_study(study, Workspace.from_options(home, storage), _COMPARISON_BUILDERS)
    comparison, conclusion = pkgutil.resolve_name(_COMPARISON_BUILDERS[stored_study.metadata.kind])(stored_study)
    return ComparisonResult(conclusion, comparison.metadata, comparison.rows, comparison.pairs)


def report(
    study: str, *, out: PathOrUri | None = None, home: PathOrUri | None = None, storage: PathOrUri | None = None
) -> Report:
    """Write a study's report, and log it to the study's MLflow run.

    Args:
        study: The study's name or MLflow run id.
        out: The output directory, or an .html file to write only the page. By default, `HOME/reports/STUDY`.
        home: The home directory that the study ran with.
        storage: The storage that the study ran with.

    Returns:
        The report's path, conclusion and rows. A failure to log it to MLflow is returned in `notes`, not raised.

    Raises:
        UniRankError: If `study` is unknown or has no finished run, or the output can't be written or would
            replace files that are not a report's.
    """
    from unirank.reporting.html import HTML_FILE_NAME, check_report_destination, write_report  # imports Matplotlib

    workspace = Workspace.from_options(home, storage)
    output_path = resolve_local_path(out) if out else None
    stored_study = load_study(study, workspace)
    metadata = stored_study.metadata
    output_path = output_path or workspace.home / "reports" / build_file_name(metadata.study)
    is_single_file = output_path.suffix.lower() in (".html", ".htm")
    content: ReportContent = pkgutil.resolve_name(get_study_spec(metadata.kind).report_builder)(stored_study)
    notes: tuple[str, ...] = ()
    with tempfile.TemporaryDirectory(prefix="unirank-") as temp_name:
        temp_directory, destination = Path(temp_name), Location.from_path(output_path)
        write_report(temp_directory, metadata, content, build_details(stored_study))
        with wrap_storage_errors(destination, "write"):
            check_report_destination(temp_directory, output_path, is_single_file=is_single_file)
            Location.from_path(temp_directory / HTML_FILE_NAME if is_single_file else temp_directory).copy_to(
                destination
            )
        try:
            stored_study.reader.log_report(stored_study.parent, temp_directory, content.conclusion)
        except UniRankError as error:
            notes = (str(error),)
    html_path = output_path if is_single_file else output_path / HTML_FILE_NAME
    return Report(
        metadata, html_path, content.conclusion, content.rows, content.fits, tuple(content.terminal_tables), notes
    )


def _reject_options(options: Mapping[str, object], scope: str) -> None:
    if names := [name for name, value in options.items() if value]:
        raise UniRankError(f"--{names[0]} applies to {scope}.")


def _fit_study(
    study: StoredStudy, model: str | None, axes: Sequence[str], metric: str | None, task: str | None, form: Form | None
) -> FitResult:
    metadata = study.metadata
    if task not in (None, *metadata.tasks):
        raise build_unknown_name_error("task", task, metadata.tasks)
    metrics = [metric] if metric else list(LOSS_NAMES)
    tasks = (task,) if task else (None, *metadata.tasks)
    fits, returns = fit_scaling_laws(study.load_rounds(model), tasks, axes=axes, metrics=metrics, form=form)
    if not fits:
        raise UniRankError(
            f"Study '{metadata.study}' has no measurements of {' or '.join(metrics)}{f' of {task}' if task else ''} "
            f"on the axes {', '.join(axes)}.\nOmit --axis, --metric or --task."
        )
    return FitResult(format_scaling_conclusion(metadata, fits, returns), fits, returns, metadata)
