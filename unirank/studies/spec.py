"""The registry of study types. Code that differs between types reads a `StudySpec`, and never tests a type's name."""

from dataclasses import dataclass

from unirank.errors import UniRankError

_REPORTS = "unirank.reporting.report"
_SCHEDULERS = "unirank.studies.execution.scheduler"


@dataclass(frozen=True, kw_only=True)
class StudySpec:
    """What distinguishes one type of study.

    Attributes:
        name: The command, and the `kind` in journals and MLflow.
        scheduler: The `module:class` of its `TrialScheduler`. Like the builders, it is imported on first use.
        report_builder: The `module:function` that builds the report's content.
        comparison_builder: The `module:function` behind `compare`, if the study compares variants.
        fits_scaling_laws: `fit`, `plan` and `scaling_runs` accept the study.
        is_single_run: The study is one final run, which needs no Ray Tune and takes no tuning options.
        is_multi_seed: Each variant is tuned and then run on several seeds. Otherwise one search keeps its winner.
        evaluates_test: Final runs are evaluated on the test split.
        group_tag: The prefix of the MLflow tags that hold a trial's label in each group of variants.
    """

    name: str
    scheduler: str
    report_builder: str
    comparison_builder: str | None = None
    fits_scaling_laws: bool = False
    is_single_run: bool = False
    is_multi_seed: bool = False
    evaluates_test: bool = True
    group_tag: str | None = None


STUDY_SPECS = {
    spec.name: spec
    for spec in (
        StudySpec(
            name="train",
            scheduler=f"{_SCHEDULERS}:TrialScheduler",
            report_builder=f"{_REPORTS}:build_search_content",
            is_single_run=True,
        ),
        StudySpec(
            name="tune", scheduler=f"{_SCHEDULERS}:TrialScheduler", report_builder=f"{_REPORTS}:build_search_content"
        ),
        StudySpec(
            name="scale",
            scheduler=f"{_SCHEDULERS}:MultiSeedScheduler",
            report_builder=f"{_REPORTS}:build_scaling_content",
            is_multi_seed=True,
            evaluates_test=False,  # its fits choose a size, so they must use validation only
            fits_scaling_laws=True,
            group_tag="axis",
        ),
        StudySpec(
            name="benchmark",
            scheduler=f"{_SCHEDULERS}:MultiSeedScheduler",
            report_builder=f"{_REPORTS}:build_benchmark_content",
            comparison_builder=f"{_REPORTS}:build_benchmark_comparison",
            is_multi_seed=True,
        ),
        StudySpec(
            name="handbook",
            scheduler=f"{_SCHEDULERS}:MultiSeedScheduler",
            report_builder=f"{_REPORTS}:build_handbook_content",
            comparison_builder=f"{_REPORTS}:build_handbook_comparison",
            is_multi_seed=True,
            group_tag="ablation",
        ),
    )
}


def get_study_spec(kind: str) -> StudySpec:
    """Return the spec of the study type `kind`, or raise `UniRankError` for one that a newer release recorded."""
    if kind not in STUDY_SPECS:
        raise UniRankError(f"The study type '{kind}' needs a newer UniRank.")
    return STUDY_SPECS[kind]
