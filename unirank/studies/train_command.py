"""The `unirank train` command that reproduces a run."""

import shlex
from collections.abc import Mapping, Sequence


def format_train_command(model: str, arguments: Sequence[str], settings: Mapping[str, object]) -> str:
    """Return the shell-quoted command that trains `model` with the options in `arguments` and a --set per setting."""
    assignments = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    return shlex.join(["unirank", "train", "--model", model, *arguments, *assignments])
