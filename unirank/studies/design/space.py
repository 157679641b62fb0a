"""Search spaces: YAML files that map settings to the values to try. See docs/tuning.md."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from unirank.display import format_count
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.models.registry import MODELS
from unirank.settings import SettingValue, normalize_setting_name
from unirank.training.recipe import check_setting_names, parse_settings
from unirank.yaml_loader import UniqueKeyLoader

MAX_GRID_POINTS = 10_000

Params = dict[str, SettingValue]
Choice = tuple[SettingValue, ...]  # one value for each of a dimension's `names`


@dataclass(frozen=True)
class Dimension:
    """One entry of a search space: a setting, or several that vary together.

    Optuna samples a number within `bounds`, or an index into `choices`. The field names are journal keys.
    """

    names: tuple[str, ...]
    choices: tuple[Choice, ...] = ()
    bounds: tuple[float, float] | None = None  # an inclusive range, instead of `choices`
    log: bool = False  # sample `bounds` on a logarithmic scale
    grid: tuple[Choice, ...] = ()  # the values for a grid search, if they differ from `choices`
    relative: bool = False  # `choices` and `grid` are multiples of the setting's default

    @property
    def optuna_name(self) -> str:
        """The name of the Optuna parameter."""
        return str(self.names)

    def build_distribution(self) -> BaseDistribution:
        """Return the distribution of the Optuna parameter."""
        if self.bounds is None:
            return CategoricalDistribution(range(len(self.choices)))
        low, high = self.bounds
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, log=self.log)
        return FloatDistribution(low, high, log=self.log)

    def decode(self, optuna_value: Any) -> Params:
        """Return the settings that `optuna_value` represents."""
        if self.bounds is None:
            return dict(zip(self.names, self.choices[optuna_value], strict=True))
        if isinstance(optuna_value, float):  # three significant digits keep tables and commands readable
            optuna_value = min(max(float(f"{optuna_value:.3g}"), self.bounds[0]), self.bounds[1])
        return {self.names[0]: optuna_value}

    def encode(self, settings: Mapping[str, Any]) -> float | None:
        """Return the Optuna value that represents `settings`, or None if they lie outside this dimension."""
        values: Any = tuple(settings.get(name) for name in self.names)
        if self.bounds is None:
            return self.choices.index(values) if values in self.choices else None
        return values[0] if values[0] is not None and self.bounds[0] <= values[0] <= self.bounds[1] else None

    def resolve_relative(self, defaults: Mapping[str, Any]) -> Dimension:
        """Return this dimension with absolute values, or raise `UniRankError` if `defaults` has no number to scale."""
        if not self.relative:
            return self
        default = defaults.get(self.names[0])
        if default is None or isinstance(default, str | bool):
            raise UniRankError(f"'times' needs a numeric default, but that of '{self.names[0]}' is {default!r}.")

        def scale_default(factors: Any) -> tuple[Choice, ...]:
            products = (default * factor for (factor,) in factors)
            values = (
                max(round(value), 1) if isinstance(default, int) else float(f"{value:.12g}") for value in products
            )
            return tuple((value,) for value in dict.fromkeys(values))

        return Dimension(self.names, scale_default(self.choices), grid=scale_default(self.grid))


@dataclass(frozen=True)
class SearchSpace:
    """The dimensions that a search varies. The field name is a journal key."""

    dimensions: tuple[Dimension, ...] = ()

    @classmethod
    def load(cls, model: str, path: Path | None = None) -> SearchSpace:
        """Load and validate a search space.

        Args:
            model: The model whose settings the space names.
            path: A YAML file. The default is the built-in space of `model`; a custom model's has only learning rates.

        Raises:
            UniRankError: The file is unreadable or invalid.
        """
        path = path or get_builtin_spaces_directory() / f"{model if model in MODELS else 'rates'}.yaml"
        with open_yaml(path, "search space") as entries:
            if not isinstance(entries, dict) or not entries:
                raise UniRankError("A search space maps settings to values, as in 'tokens: [2, 4, 8]'.")
            space = cls(tuple(_parse_dimension(model, str(key), entry) for key, entry in entries.items()))
            if duplicates := [name for name in space.names if space.names.count(name) > 1]:
                raise UniRankError(f"'{duplicates[0]}' is given twice.")
            return space

    @property
    def names(self) -> list[str]:
        """The names of all searched settings."""
        return [name for dimension in self.dimensions for name in dimension.names]

    def resolve(self, defaults: Mapping[str, Any], fixed_settings: Mapping[str, object]) -> SearchSpace:
        """Return the space with multiples of `defaults` resolved, without dimensions that name `fixed_settings`."""
        searched = (dimension for dimension in self.dimensions if fixed_settings.keys().isdisjoint(dimension.names))
        return SearchSpace(tuple(dimension.resolve_relative(defaults) for dimension in searched))

    def iter_grid_points(self) -> Iterator[Params]:
        """Return the points of a grid search, or raise `UniRankError` for a range without `grid` or too many points."""
        axes = [dimension.grid or dimension.choices for dimension in self.dimensions]
        if () in axes:
            name = self.dimensions[axes.index(())].names[0]
            raise UniRankError(f"A grid needs values for '{name}'.\nGive it a list, or add 'grid: [...]' to its range.")
        if (point_count := math.prod(map(len, axes))) > MAX_GRID_POINTS:
            raise UniRankError(
                f"The grid has {point_count:,} points; the limit is {MAX_GRID_POINTS:,}.\nUse --search tpe."
            )
        return (dict(zip(self.names, itertools.chain(*point), strict=True)) for point in itertools.product(*axes))


@contextlib.contextmanager
def open_yaml(path: Path, description: str) -> Iterator[Any]:
    """Yield the content of the YAML file at `path`, which error messages call `description`.

    Raises:
        UniRankError: The file is unreadable or malformed. An error from the `with` block is prefixed with `path`.
    """
    try:
        yield yaml.load(path.read_bytes(), UniqueKeyLoader)
    except OSError as error:
        raise UniRankError(f"Cannot read the {description} {path}: {error.strerror}.") from error
    except (yaml.YAMLError, UniRankError) as error:
        message = str(error) if isinstance(error, UniRankError) else " ".join(str(error).split())
        raise UniRankError(f"{path}: {message}") from error


def get_builtin_spaces_directory() -> Path:
    """Return `search_spaces/`, which is inside the package in a wheel, and beside it in a checkout."""
    package_directory = Path(__file__).parents[2]
    wheel_directory = package_directory / "search_spaces"
    return wheel_directory if wheel_directory.is_dir() else package_directory.parent / "search_spaces"


def _parse_dimension(model: str, key: str, entry: Any) -> Dimension:
    names = tuple(normalize_setting_name(name) for name in key.split(","))
    check_setting_names(model, names)

    def parse_choice(item: Any) -> Any:
        values = item if isinstance(item, list) and len(names) > 1 else [item]
        if len(values) != len(names) or any(isinstance(value, list | dict) for value in values):
            raise UniRankError(f"Each choice of '{key}' must be {format_count(len(names), 'scalar')}, not {item}.")
        return tuple(parse_settings(model, dict(zip(names, values, strict=True))).values())

    def parse_factor(item: Any) -> Choice:
        if isinstance(item, bool) or not isinstance(item, int | float) or not 0 < item < math.inf:
            raise UniRankError(f"The multiples of '{key}' must be positive numbers, such as 0.5 and 2, not {item!r}.")
        return (item,)

    def parse_list(items: Any, parse_item: Callable[[Any], Choice]) -> tuple[Choice, ...]:
        if items == []:
            raise UniRankError(f"'{key}' has an empty list.")
        return tuple(dict.fromkeys(map(parse_item, items if isinstance(items, list) else [items])))

    if not isinstance(entry, dict) or len(names) > 1:
        return Dimension(names, parse_list(entry, parse_choice))
    is_relative = "times" in entry
    allowed_keys = ("times", "grid") if is_relative else ("low", "high", "log", "grid")
    for entry_key in entry:
        if entry_key not in allowed_keys:
            raise build_unknown_name_error(f"key under '{key}':", entry_key, allowed_keys)
    grid = parse_list(entry["grid"], parse_factor if is_relative else parse_choice) if "grid" in entry else ()
    if is_relative:
        return Dimension(names, parse_list(entry["times"], parse_factor), grid=grid, relative=True)
    if not {"low", "high"} <= entry.keys():
        raise UniRankError(f"The range of '{key}' needs both 'low' and 'high'.")
    (low,), (high,), log = parse_choice(entry["low"]), parse_choice(entry["high"]), entry.get("log", False)
    if isinstance(low, str | bool | None) or high is None or not low < high:
        raise UniRankError(f"The range of '{key}' needs two numbers with 'low' below 'high', not {low} and {high}.")
    if not isinstance(log, bool):
        raise UniRankError(f"'log' of '{key}' must be true or false, not {log!r}.")
    if log and low <= 0:
        raise UniRankError(f"The log range of '{key}' needs 'low' above 0, not {low}.")
    return Dimension(names, bounds=(low, high), log=log, grid=grid)
