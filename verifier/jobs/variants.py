"""Lists the variants of a comparison, and expands its instances over them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from verifier.errors import InputError
from verifier.jobs.instances import Instance, check_instance_count
from verifier.jobs.schema import Comparison
from verifier.settings import Settings

MAX_VARIANTS = 200


@dataclass(frozen=True)
class Variant:
    name: str
    changes: Mapping[str, Any]
    command: str | None = None


def list_variants(comparison: Comparison, path: Path) -> list[Variant]:
    """List each named variant with each matrix cell, and then the external verifiers."""
    matrix = comparison.matrix
    variants = []
    for (name, changes), *values in itertools.product(
        comparison.variants.items() or [("", {})], *matrix.values()
    ):
        cell = dict(zip(matrix, values, strict=True))
        name_parts = [name] if name else []
        name_parts += [_format_setting(key, value) for key, value in cell.items()]
        variants.append(Variant(", ".join(name_parts) or "vesper", changes | cell))
        if len(variants) > MAX_VARIANTS:
            raise InputError(f"{path}: exceeds the limit of {MAX_VARIANTS} variants")
    variants += [Variant(name, {}, command) for name, command in comparison.verifiers.items()]
    names = [variant.name for variant in variants]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{path}: two variants are named '{name}'")
    if comparison.seeds and any("seed" in variant.changes for variant in variants):
        raise InputError(f"{path}: 'seeds' would override the 'seed' of a variant")
    return variants


def _format_setting(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) and value.isprintable() else json.dumps(value)}"


def expand_variants(
    instances: Sequence[Instance], variants: Sequence[Variant], seeds: Sequence[int], path: Path
) -> list[Instance]:
    """Return an instance per seed, instance and variant, in that nesting order.

    Interleaving the variants keeps a drift in the machine's speed from biasing any of them.
    """
    repeats = [{"seed": seed} for seed in dict.fromkeys(seeds)] or [{}]
    check_instance_count(len(instances) * len(variants) * len(repeats), path)
    expanded = []
    for repeat, instance, variant in itertools.product(repeats, instances, variants):
        # Fix the thread count, or the last instances would be timed with more cores.
        changes = {"threads": instance.settings.threads or 1, **variant.changes, **repeat}
        settings = Settings().with_changes({**instance.explicit_settings, **changes})
        expanded.append(
            replace(instance, settings=settings, variant=variant.name, command=variant.command)
        )
    return expanded
