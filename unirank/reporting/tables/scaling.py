"""The tables of a `scale` study."""

from collections.abc import Sequence

import pandas as pd

from unirank.analysis.scaling.fitting import SIZE_AXES
from unirank.analysis.scaling.types import MarginalReturn, ScalingFit
from unirank.analysis.units import format_si_number
from unirank.reporting.document import Table
from unirank.reporting.formatting import format_hardware_warning, format_number

_EXPONENT_NAMES = ("alpha", "beta", "gamma")


def build_law_table(fits: Sequence[ScalingFit], name: str = "laws", title: str = "Scaling laws") -> Table:
    """Return a table called `name` and `title`, with the formula and hold-out error of each of `fits`."""
    rows = []
    for fit in fits:
        holdout = fit.law.holdout
        exponents = [estimate.to_text(".2f") for key, estimate in fit.law.parameters.items() if key in _EXPONENT_NAMES]
        rows.append(
            {
                "Model": str(fit.model),
                "Axis": str(fit.axis),
                "Loss": f"{fit.loss} of {fit.task}" if fit.task else fit.loss,
                "Scaling law": fit.law.formula or f"No reliable scaling law: {fit.law.reason}",
                "Exponent (90%)": ", ".join(exponents) or "–",
                "Hold-out error": format_number(holdout and holdout.error),
                "Noise": format_number(holdout and holdout.noise),
            }
        )
    caption = (
        "Validation losses. The form is the simplest one whose error on the held-out largest sizes ties with the "
        "lowest. Noise is the hold-out error expected from seed variance alone."
    )
    data = pd.json_normalize([fit.to_dict() for fit in fits])
    reliable_rows = frozenset(index for index, fit in enumerate(fits) if fit.law.reliable)
    return Table(name, title, caption, rows, data, reliable_rows, ("Model", "Axis", "Loss", "Scaling law"))


def build_return_table(returns: Sequence[MarginalReturn]) -> Table:
    """Return a table with the gain and the cost of each of `returns`."""
    rows = [
        {
            "Model": step.model,
            "Loss": step.loss,
            "Axis": step.axis,
            "Step": f"{format_si_number(step.start)} to {format_si_number(step.end)}",
            "FLOPs": f"{step.cost_ratio:.2f} ×",
            "Basis": step.basis,
            "Gain (90%)": step.gain.to_text(),
            "Gain per doubling of FLOPs": step.per_doubling.to_text() if step.per_doubling else "no added FLOPs",
        }
        for step in returns
    ]
    caption = (
        "One step up from the base size, in executed FLOPs; for data, the last doubling. The gain comes from the "
        "axis's scaling law. Without a reliable one, it is measured between the two sizes and does not extrapolate."
    )
    data = pd.json_normalize([step.to_dict() for step in returns])
    terminal_headings = ("Model", "Loss", "Axis", "Step", "Basis", "Gain per doubling of FLOPs")
    return Table("returns", "Marginal return by axis", caption, rows, data, terminal_headings=terminal_headings)


def build_size_table(size_means: pd.DataFrame, hardware: Sequence[str]) -> Table:
    """Return a table of `size_means`, from `aggregate_by_size`. The caption warns if the runs' `hardware` differs."""
    rows = [
        {
            "Model": row["model"],
            "Axis": row["axis"],
            **{name.title(): format_number(row[name], ",.0f") for name in SIZE_AXES},
            "Mean history length": format_number(row["mean_window_events"], ".1f"),
            "Parameters": format_si_number(row["dense_parameters"]),
            "FLOPs": format_si_number(row["flops_per_sample"]),
            "Learning rate": format_number(row["learning_rate"], ".2g"),
            "Seeds": str(row["seeds"]),
            "AUC": format_number(row["auc"]) + ("" if pd.isna(row["auc_sd"]) else f" ± {row['auc_sd']:.4f}"),
            "Logloss": format_number(row["logloss"]),
            "Seconds": format_number(row["device_seconds"], ",.1f"),
        }
        for row in size_means.to_dict("records")
    ]
    caption = (
        "Validation means over seeds at the end of the epoch, ± their standard deviation. Parameters are dense, FLOPs "
        "are those executed in one sample's forward pass, and the mean history length excludes padding."
    ) + format_hardware_warning(hardware)
    terminal_headings = ("Model", "Axis", "Width", "Depth", "Length", "FLOPs", "AUC", "Logloss")
    return Table("sizes", "Sizes", caption, rows, size_means, terminal_headings=terminal_headings)
