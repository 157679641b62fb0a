"""The options that several commands share, derived from `StudyConfig`, and the parsing of their values."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from unirank.errors import UniRankError
from unirank.models.registry import resolve_model_name
from unirank.settings import normalize_setting_name
from unirank.studies.config import DEFAULT_SEEDS, OptionInfo, list_options

Command = Callable[..., None]


def declare_option(panel: str, help_text: str, *flags: str, metavar: str | None = None) -> Any:
    """Return a Typer option in the section `panel` of `--help`. Without `flags`, its parameter's name gives one."""
    return typer.Option(*flags, help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False)


def _declare_config_option(name: str) -> Any:
    info = list_options()[name]
    return declare_option(info.panel, info.help, *filter(None, [info.flag]), metavar=info.metavar)


Raw = Annotated[str | None, _declare_config_option("raw")]
Protocol = Annotated[str | None, _declare_config_option("protocol")]
UserFraction = Annotated[float, _declare_config_option("user_fraction")]
Device = Annotated[str, _declare_config_option("device")]
Address = Annotated[str | None, _declare_config_option("address")]
Home = Annotated[str | None, _declare_config_option("home")]
Storage = Annotated[str | None, _declare_config_option("storage")]

Json = Annotated[bool, declare_option("Records", "Print one JSON object on stdout, and all else on stderr.", "--json")]
Dataset = Annotated[
    str,
    declare_option(
        "Data",
        "A name (see `unirank datasets`), a YAML file for your own log, or a directory of blocks.",
        metavar="NAME",
    ),
]
Model = Annotated[str, declare_option("Model", "A model (see `unirank models`), or FILE.py:Class.", metavar="NAME")]
Models = Annotated[
    list[str] | None,
    declare_option(
        "Model", "Models, as in rankmixer,onetrans, or FILE.py:Class.", "--model", "--models", metavar="NAMES"
    ),
]
PositionalModels = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="MODEL")]  # as in --models a b
Seeds = Annotated[
    int,
    declare_option(
        "Study", f"Final runs of each variant, each on its own seed. Default: {DEFAULT_SEEDS}.", metavar="N"
    ),
]


def add_config_options(config_options: Mapping[str, OptionInfo]) -> Callable[[Command], Command]:
    """Return a decorator that adds `config_options` to a command, which receives them in its last parameter.

    An option that the user omits arrives as None, or False for a flag, so its default is that of `StudyConfig`.
    """

    def build_parameter(name: str, info: OptionInfo) -> inspect.Parameter:
        is_flag = info.cli_type is bool
        annotation = Annotated[bool if is_flag else info.cli_type | None, _declare_config_option(name)]  # type: ignore[valid-type]
        default = False if is_flag else None
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += [build_parameter(name, info) for name, info in config_options.items()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def parse_models(option_values: list[str] | None, positional_values: list[str] | None) -> list[str]:
    """Return the models in `option_values` of --model and the `positional_values` after them, split at commas.

    Raises `UniRankError` for an unknown model, or positional values without --model.
    """
    if positional_values and not option_values:
        raise UniRankError(f"'{positional_values[0]}' belongs to no option.\nName models with --model.")
    values = [*(option_values or ()), *(positional_values or ())]
    return [resolve_model_name(name.strip()) for value in values for name in value.split(",") if name]


def parse_axes(values: list[str] | None) -> dict[str, list[str] | None]:
    """Return the sizes of each axis in `values` of --axis, such as `width=32,64`. A bare name maps to None."""
    axes: dict[str, list[str] | None] = {}
    for value in values or []:
        names, equals, sizes = value.partition("=")
        axes |= {normalize_setting_name(name): sizes.split(",") if equals else None for name in names.split(",")}
    return axes


def parse_assignments(assignments: list[str] | None) -> dict[str, str]:
    """Return the settings in `assignments` of --set. Raises `UniRankError` for a malformed or conflicting one."""
    settings: dict[str, str] = {}
    for assignment in assignments or []:
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UniRankError(f"--set takes NAME=VALUE, as in width=128, not '{assignment}'.")
        if settings.setdefault(normalize_setting_name(name), value) != value:
            raise UniRankError(f"--set gives '{name}' two different values.")
    return settings
