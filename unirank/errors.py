"""Errors that users can act on."""

import difflib
from collections.abc import Iterable


class UniRankError(Exception):
    """An expected failure. Its message names the cause and the remedy."""


def build_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> UniRankError:
    """Return the error for an unknown `name` of a `kind`, such as "model". It suggests the closest of `valid_names`."""
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    return UniRankError(f"Unknown {kind} '{name}'.{hint}\nChoose from: {', '.join(choices)}.")
