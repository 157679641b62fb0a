"""Ablations: the variants that `handbook` compares with a base model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unirank.data.schema import Schema
from unirank.errors import UniRankError, build_unknown_name_error
from unirank.models.registry import get_short_name
from unirank.studies.design.space import get_builtin_spaces_directory, open_yaml
from unirank.studies.design.variants import StudyDesign, Variant
from unirank.workspace.layout import resolve_local_path

ABLATIONS = ("tokenizers", "activations", "enhancements", "optimizers")
MAX_VARIANTS = 200
_YAML_KEYS = ("bases", "variants", "tune_rate", "paper")
_BASE_LABEL = "base"


@dataclass(frozen=True)
class Ablation:
    """The content of one ablation file."""

    name: str
    bases: list[str]  # the default base models
    variants: dict[str, dict[str, object]]  # setting overrides by label
    tune_learning_rate: bool  # separately for each variant
    paper_overrides: dict[str, dict[str, object]]  # additional overrides by label, under `--preset paper`

    @classmethod
    def load_all(cls, names: Sequence[str]) -> list[Ablation]:
        """Load the ablations in `names`, each a built-in name or a YAML file. An empty list selects all built-in ones.

        Raises:
            UniRankError: A name is unknown, a file is invalid, or two files have the same stem.
        """
        paths = list(dict.fromkeys(map(_resolve_ablation_path, names or ABLATIONS)))
        stems = [path.stem for path in paths]
        if duplicates := [stem for stem in stems if stems.count(stem) > 1]:
            raise UniRankError(f"Two ablations are named '{duplicates[0]}'.\nRename one of the files.")
        return list(map(cls.load, paths))

    @classmethod
    def load(cls, path: Path) -> Ablation:
        """Load the YAML file at `path`, whose stem is the ablation's name, or raise `UniRankError` if it is invalid."""
        with open_yaml(path, "ablation") as entries:
            if not re.fullmatch(r"[\w-]{1,100}", path.stem, re.ASCII):
                raise UniRankError("The file name is the ablation's name, so use only letters, digits, '_' and '-'.")
            if not isinstance(entries, dict):
                raise UniRankError("An ablation lists 'variants', as in 'variants: {wide: {expansion: 4}}'.")
            for key in entries.keys() - _YAML_KEYS:
                raise build_unknown_name_error("key", key, _YAML_KEYS)
            variants = _parse_overrides(entries.get("variants"))
            if not 1 <= len(variants) <= MAX_VARIANTS:
                raise UniRankError(f"'variants' needs from 1 to {MAX_VARIANTS} entries, not {len(variants)}.")
            if _BASE_LABEL in variants:
                raise UniRankError(f"The label '{_BASE_LABEL}' is reserved.\nRename that entry of 'variants'.")
            bases, tune_learning_rate = entries.get("bases", ["rankmixer"]), entries.get("tune_rate", False)
            if not isinstance(bases, list) or not bases:
                raise UniRankError(f"'bases' must be a non-empty list of models, not {bases!r}.")
            if not isinstance(tune_learning_rate, bool):
                raise UniRankError(f"'tune_rate' must be true or false, not {tune_learning_rate!r}.")
            paper_overrides = _parse_overrides(entries.get("paper", {}))
            return cls(path.stem, list(map(str, bases)), variants, tune_learning_rate, paper_overrides)

    def build_variant(self, label: str, base: Variant, schema: Schema) -> Variant:
        """Return `base` with the overrides of `label`, or raise `UniRankError` if they don't fit it or `schema`."""
        paper_overrides = self.paper_overrides.get(label, {}) if base.published_dataset else {}
        overrides = {name: value for name, value in paper_overrides.items() if name not in base.fixed_settings}
        overrides |= self.variants[label]
        variant = base.override_settings(overrides, schema)
        for name in overrides.keys() - variant.default_settings.keys():
            raise UniRankError(f"'{name}' has no effect with these settings.")
        return variant


def build_handbook_design(pairs: Sequence[tuple[Ablation, Variant]], schema: Schema) -> StudyDesign:
    """Return the design of a `handbook` study. Variants that don't apply to their base are skipped with a note.

    Args:
        pairs: Each ablation with one of its base variants.
        schema: The dataset's schema.

    Raises:
        UniRankError: No variant differs from its base.
    """
    design = StudyDesign()
    for ablation, base in pairs:
        variants, skip_reasons = {}, {}
        for label in ablation.variants:
            try:
                variants[label] = ablation.build_variant(label, base, schema)
            except UniRankError as error:
                skip_reasons[label] = str(error).splitlines()[0]
        subject = f"{get_short_name(base.model)}, {ablation.name}"
        distinct_variants = {label: variant for label, variant in variants.items() if variant.key != base.key}
        if not distinct_variants:
            reason = next(iter(skip_reasons.values()), "no variant differs from the base.")
            design.notes.append(f"Skipped {subject}: {reason}")
            continue
        design.notes += [f"Skipped {subject}, {label}: {reason}" for label, reason in skip_reasons.items()]
        # A variant that equals the base provides its label.
        base_label = next((label for label in variants if label not in distinct_variants), _BASE_LABEL)
        for label, variant in ({base_label: base} | distinct_variants).items():
            final_variant = variant.add_learning_rate_search() if ablation.tune_learning_rate else variant
            design.add_variant(final_variant, ablation.name, label, is_base=label == base_label)
    if not design.variants:
        raise UniRankError(f"There is nothing to compare. {design.notes[0]}")
    return design


def _resolve_ablation_path(name: str) -> Path:
    if name.lower() in ABLATIONS:
        return get_builtin_spaces_directory() / "handbook" / f"{name.lower()}.yaml"
    if not name.endswith((".yaml", ".yml")):
        raise build_unknown_name_error("ablation", name, [*ABLATIONS, "FILE.yaml"])
    return resolve_local_path(name)


def _parse_overrides(entry: object) -> dict[str, dict[str, object]]:
    if not isinstance(entry, dict) or not all(isinstance(settings, dict) for settings in entry.values()):
        raise UniRankError("Each variant maps settings to values, as in 'variants: {wide: {expansion: 4}}'.")
    return {str(label): {str(name): value for name, value in settings.items()} for label, settings in entry.items()}
