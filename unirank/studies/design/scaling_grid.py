"""The model sizes that `scale` trains: sweeps along width, depth and length, one axis at a time or jointly."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unirank.data.blocks import Manifest
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.models.base import ModelSettings
from unirank.models.registry import get_short_name
from unirank.studies.design.space import get_builtin_spaces_directory, open_yaml
from unirank.studies.design.variants import StudyDesign, Variant, list_setting_names
from unirank.training.recipe import SMALL_DATA_SAMPLES

AXES = ("width", "depth", "length")
MAX_SIZES_PER_AXIS = 20
_ANY_MODEL = ""


@dataclass(frozen=True)
class AxisSweep:
    """The sizes to train along one axis."""

    sizes: list[int]  # ascending
    constant_settings: Mapping[str, object] = field(default_factory=dict)  # applied at every size

    @classmethod
    def parse(cls, axis: str, entry: Any) -> AxisSweep:
        """Parse the `entry` of `axis`, a list of sizes or `{sizes: ..., with: ...}`, or raise `UniRankError`."""
        if axis not in AXES:
            raise build_unknown_name_error("axis", axis, AXES)
        mapping = entry if isinstance(entry, Mapping) else {"sizes": entry}
        sizes, constant_settings = mapping.get("sizes"), mapping.get("with", {})
        is_list = isinstance(sizes, Sequence) and not isinstance(sizes, str)
        if mapping.keys() - {"sizes", "with"} or not is_list or not isinstance(constant_settings, Mapping):
            raise UniRankError(f"'{axis}' takes a list of sizes, or {{sizes: [...], with: {{SETTING: VALUE}}}}.")
        if not sizes or len(sizes) > MAX_SIZES_PER_AXIS:
            raise UniRankError(f"'{axis}' needs from 1 to {MAX_SIZES_PER_AXIS} sizes, not {len(sizes or ())}.")
        return cls(sorted({int(ModelSettings.parse_value(axis, size) or 0) for size in sizes}), constant_settings)


SweepsByModel = dict[str, dict[str, AxisSweep]]  # by model name or `_ANY_MODEL`, then by axis
_GridPoint = tuple[str, str, dict[str, object]]  # group, label, setting overrides


@dataclass(frozen=True)
class ScalingGrid:
    """The sizes that the options of `scale` select."""

    axes: tuple[str, ...]  # empty selects every axis that --set does not fix
    explicit_sweeps: dict[str, AxisSweep]  # the sizes listed in --axis
    joint: bool
    file_sweeps: SweepsByModel | None  # from --ladders

    @classmethod
    def from_options(
        cls, models: Sequence[str], axes: Mapping[str, Any], joint: bool, file: Path | None
    ) -> ScalingGrid:
        """Validate the options of `scale`, as far as is possible without the dataset.

        Args:
            models: The models to scale.
            axes: The sizes of each selected axis, or None for its default sizes.
            joint: Whether to vary the axes together.
            file: A YAML file that replaces the default sizes.

        Raises:
            UniRankError: An axis is unknown or applies to no model, or the sizes or the file are invalid.
        """
        for axis in axes:
            if axis not in AXES:
                raise build_unknown_name_error("axis", axis, AXES)
            if not any(axis in list_setting_names(model) for model in models):
                raise UniRankError(f"--axis {axis} is not a setting of {' or '.join(map(get_short_name, models))}.")
        if joint and len(axes) == 1:
            raise UniRankError(f"--joint needs two or three axes, but --axis names only {next(iter(axes))}.")
        explicit_sweeps = {axis: AxisSweep.parse(axis, sizes) for axis, sizes in axes.items() if sizes is not None}
        file_sweeps = load_sweeps(file) if file else None
        return cls(tuple(axis for axis in AXES if axis in axes), explicit_sweeps, joint, file_sweeps)

    def build_design(self, bases: Mapping[str, Variant], manifest: Manifest) -> StudyDesign:
        """Return a variant with a learning rate search for each size. An invalid default size is skipped with a note.

        Args:
            bases: Each model's variant at its default size.
            manifest: Describes the dataset.

        Raises:
            UniRankError: A size that the user chose is invalid, no size is valid, or --set fixes a swept axis.
        """
        design = StudyDesign()
        for base in bases.values():
            sweeps = self._select_sweeps(base)
            if not sweeps:  # the rounds of its runs still provide a data axis
                design.add_variant(base.add_learning_rate_search(), "data", "default")
            points = _iter_joint_points(sweeps) if self.joint and len(sweeps) > 1 else _iter_axis_points(sweeps)
            for group, label, settings in points:
                # --set takes precedence over a sweep's constant settings, but not over its sizes.
                overrides = {
                    name: value for name, value in settings.items() if name == group or name not in base.fixed_settings
                }
                try:
                    variant = base.override_settings(overrides, manifest.schema).add_learning_rate_search()
                    design.add_variant(variant, group, label)
                except UniRankError as error:
                    reason = f"{get_short_name(base.model)} can't run at {group} {label}: {error}"
                    if group in self.explicit_sweeps or self.file_sweeps:
                        raise UniRankError(reason) from error
                    design.notes.append(f"{reason.splitlines()[0]} This size is skipped.")
        if not design.variants:
            raise UniRankError(f"No size is valid. {design.notes[0]}\nList other sizes, as in --axis width=32,64,128.")
        return design

    def _select_sweeps(self, base: Variant) -> dict[str, AxisSweep]:
        """Return the sweep of each axis for `base`: from --axis, else from --ladders, else the built-in one."""
        stem = "paper" if base.published_dataset else "small" if base.train_samples < SMALL_DATA_SAMPLES else "large"
        builtin_sweeps = load_sweeps(get_builtin_spaces_directory() / "scaling" / f"{stem}.yaml")
        default_sweeps = _get_model_sweeps(self.file_sweeps or builtin_sweeps, base.model)
        axes = self.axes or [axis for axis in AXES if axis in default_sweeps and axis not in base.fixed_settings]
        fixed_axes = [axis for axis in axes if axis in base.fixed_settings]
        if fixed_axes and (self.joint or len(self.axes) == 1):
            raise UniRankError(f"--set fixes {fixed_axes[0]}, which --axis sweeps.\nRemove one of the two options.")
        sweeps = _get_model_sweeps(builtin_sweeps, base.model) | default_sweeps | self.explicit_sweeps
        return {axis: sweeps[axis] for axis in axes if axis in base.default_settings}


def load_sweeps(path: Path) -> SweepsByModel:
    """Load the sweeps in the YAML file at `path`, or raise `UniRankError` if it is invalid."""
    with open_yaml(path, "--ladders file") as entries:
        if not isinstance(entries, dict) or not entries:
            raise UniRankError("A --ladders file maps axes to sizes, as in 'width: [32, 64, 128]'.")
        models = entries.pop("models", {})
        if not isinstance(models, dict) or not all(isinstance(axes, dict) for axes in models.values()):
            raise UniRankError("'models' maps each model to its sizes, as in 'models: {din: {width: [32, 64]}}'.")
        return {
            str(model).lower(): {axis: AxisSweep.parse(axis, entry) for axis, entry in axes.items()}
            for model, axes in {_ANY_MODEL: entries, **models}.items()
        }


def _get_model_sweeps(sweeps: SweepsByModel, model: str) -> dict[str, AxisSweep]:
    return sweeps[_ANY_MODEL] | sweeps.get(get_short_name(model), {})


def _iter_axis_points(sweeps: Mapping[str, AxisSweep]) -> Iterator[_GridPoint]:
    for axis, sweep in sweeps.items():
        yield from ((axis, str(size), {**sweep.constant_settings, axis: size}) for size in sweep.sizes)


def _iter_joint_points(sweeps: Mapping[str, AxisSweep]) -> Iterator[_GridPoint]:
    """Yield the full grid of two axes. Three axes form a Latin square: each pair of sizes once, 25 points for 125."""
    row_axis, column_axis, *other_axes = sorted(sweeps, key=lambda axis: -len(sweeps[axis].sizes))
    constant_settings = {name: value for sweep in sweeps.values() for name, value in sweep.constant_settings.items()}
    grid = itertools.product(enumerate(sweeps[row_axis].sizes), enumerate(sweeps[column_axis].sizes))
    for (row, row_size), (column, column_size) in grid:
        sizes = {row_axis: row_size, column_axis: column_size}
        sizes |= {axis: sweeps[axis].sizes[(row + column) % len(sweeps[axis].sizes)] for axis in other_axes}
        yield "joint", " ".join(f"{axis}={sizes[axis]}" for axis in sweeps), constant_settings | sizes
