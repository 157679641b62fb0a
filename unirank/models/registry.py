"""The model registry: built-in models, installed entry points, and users' files given as `FILE.py:Class`.

A model is imported on first use, so that a misspelt name fails without loading torch.
"""

import contextlib
import importlib.metadata
import importlib.util
import inspect
import linecache
import os
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from unirank.errors import UniRankError, build_unknown_name_error
from unirank.files import compute_digest

if TYPE_CHECKING:
    from unirank.models.base import Model

ENTRY_POINT_GROUP = "unirank.models"
MODELS = {
    "hiformer": "unirank.models.hiformer:HiFormer",
    "rankmixer": "unirank.models.rankmixer:RankMixer",
    "zenith": "unirank.models.zenith:Zenith",
    "tokenmixer": "unirank.models.tokenmixer:TokenMixer",
    "unimixer": "unirank.models.unimixer:UniMixer",
    "hemix": "unirank.models.hemix:HeMix",
    "ssr": "unirank.models.ssr:SSR",
    "onetrans": "unirank.models.onetrans:OneTrans",
    "longer": "unirank.models.longer:LONGER",
    "hyformer": "unirank.models.hyformer:HyFormer",
    "mixformer": "unirank.models.mixformer:MixFormer",
    "infnet": "unirank.models.infnet:INFNet",
    "est": "unirank.models.est:EST",
    "tokenformer": "unirank.models.tokenformer:TokenFormer",
    "ultrahstu": "unirank.models.ultrahstu:UltraHSTU",
    "lr": "unirank.models.lr:LogisticRegression",
    "din": "unirank.models.din:DIN",
    "dcnv2": "unirank.models.dcnv2:DCNv2",
}


_file_sources: dict[str, str] = {}  # the source code of users' model files, by canonical name


def list_registered_models() -> dict[str, str]:
    """Return the `module:Class` path of each built-in and entry-point model, by name."""
    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return MODELS | {entry.name.lower(): entry.value for entry in entry_points if entry.name.lower() not in MODELS}


def resolve_model_name(name: str) -> str:
    """Return the canonical form of `name`: a lower-case registered name, or `/absolute/path.py:Class`.

    A model file is read again on each call, and its source is cached.

    Raises:
        UniRankError: `name` is not registered, has no class name, or names a file that can't be read.
    """
    file_path, _, class_name = name.rpartition(":")
    if name.endswith(".py"):
        raise UniRankError(f"Model '{name}' has no class name. Use --model {name}:MyModel.")
    if not file_path.endswith(".py"):
        if name.lower() not in MODELS and name.lower() not in list_registered_models():
            raise build_unknown_name_error("model", name, [*list_registered_models(), "FILE.py:Class"])
        return name.lower()
    path = Path(file_path).expanduser().resolve()
    try:
        _file_sources[f"{path}:{class_name}"] = importlib.util.decode_source(path.read_bytes())
    except (OSError, ValueError, SyntaxError) as error:
        raise UniRankError(f"Cannot read the model file {path}: {getattr(error, 'strerror', error)}.") from error
    return f"{path}:{class_name}"


def get_short_name(name: str) -> str:
    """Return the display name of the model `name`: its registered name or its class name, in lower case."""
    return name.rpartition(":")[2].lower()


def get_file_source(name: str) -> str | None:
    """Return the cached source of the model `name`, or None if it doesn't come from a user's file.

    A recipe is serialized with this source, because a worker may not have the file.
    """
    return _file_sources.get(name)


def register_file_source(name: str, source: str | None) -> None:
    """Cache `source`, from `get_file_source` in another process, for the model `name`. None is ignored."""
    if source is not None:
        _file_sources[name] = source


def get_custom_source(name: str) -> str:
    """Return the source of the module that defines the model `name`, or "" for a built-in model.

    It is part of a study's identity, so editing a custom model starts a new study.

    Raises:
        UniRankError: The model is unknown or fails to import.
    """
    if name in MODELS:
        return ""
    return _file_sources.get(name) or inspect.getsource(sys.modules[load_model_class(name).__module__])


def load_model_class(name: str) -> "type[Model]":
    """Import and return the class of the model `name`.

    Raises:
        UniRankError: The model is unknown, fails to import, or is not a subclass of `Model`.
    """
    from unirank.models.base import Model

    if name in MODELS:
        return pkgutil.resolve_name(MODELS[name])
    name = name if name in _file_sources else resolve_model_name(name)
    file_path, _, class_name = name.rpartition(":")
    with wrap_model_errors(name, "Cannot load"):
        if file_path:
            model_class = getattr(_load_module(file_path, _file_sources[name]), class_name)
        else:
            model_class = pkgutil.resolve_name(list_registered_models()[name])
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise UniRankError(f"{name} must be a subclass of unirank.models.base.Model.")
    return model_class


@contextlib.contextmanager
def wrap_model_errors(name: str, message_prefix: str) -> Iterator[None]:
    """Convert exceptions from the code of the model `name` to a `UniRankError` that starts with `message_prefix`.

    The message includes the line number if the exception comes from a user's file.
    """
    try:
        yield
    except UniRankError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == name.rpartition(":")[0]]
        location = f" at line {line_numbers[-1]}" if line_numbers else ""
        reason = f"{type(error).__name__}: {str(error).partition(os.linesep)[0]}"
        raise UniRankError(f"{message_prefix} the model {name}{location}: {reason}") from error


def _load_module(file_path: str, source: str) -> types.ModuleType:
    """Execute `source` as a module, once for each `file_path` and content."""
    module_name = f"unirank_model_{compute_digest([file_path, source])}"
    if module_name not in sys.modules:
        module = sys.modules[module_name] = types.ModuleType(module_name)  # `dataclass` needs this entry
        module.__file__ = file_path
        linecache.cache[file_path] = (len(source), None, source.splitlines(keepends=True), file_path)  # for tracebacks
        try:
            exec(compile(source, file_path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
