"""Export plans: the provider, precision and shapes that a graph is built for."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, reason_of, suggest
from featurestore.util.schema import located, parse

PRECISIONS = {"cpu": ("fp32", "int8"), "cuda": ("fp16", "fp32"), "tensorrt": ("fp16", "fp32")}  # the default first
INT8_SCHEME = "ONNX Runtime int8 weights and activations, row scales, fp32 elsewhere"
# A wheel carries the plans inside the package; a checkout keeps them at its top, for editing.
SHIPPED = (Path(__file__).parent / "shipped", Path(__file__).parents[3] / "export")


@dataclass(frozen=True)
class Range:
    """Sizes from 1 to `max`. TensorRT tunes its kernels for `typical`."""

    typical: int
    max: int

    def __post_init__(self) -> None:
        if not 1 <= self.typical <= self.max:
            raise ValueError("Give whole numbers with 1 <= typical <= max")


@dataclass(frozen=True)
class Plan:
    """What a graph is built for. docs/export.md describes the keys."""

    provider: str
    precision: str
    fusions: bool
    batch: Range
    length: Range
    batch_tokens: int
    workspace_gib: float = 4

    def __post_init__(self) -> None:
        if self.batch_tokens < 1:
            raise ValueError("Give batch_tokens a whole number above 0")
        if not 0 < self.workspace_gib < 1e4:
            raise ValueError("Give workspace_gib a size in GiB")

    @property
    def fuses(self) -> bool:
        """Whether operators are fused. TensorRT rejects those, and they would hide weights from quantization."""
        return self.fusions and self.provider != "tensorrt" and self.precision != "int8"

    def largest_batch(self, tokens: int) -> int:
        """How many rows of this many tokens, or image patches, go in a batch."""
        return max(1, min(self.batch.max, self.batch_tokens // tokens))

    def changed(self, provider: str | None = None, precision: str | None = None) -> "Plan":
        """The plan with another provider or precision. It refuses a pair that doesn't exist."""
        plan = replace(self, provider=provider or self.provider, precision=precision or self.precision)
        if plan.provider not in PRECISIONS:
            raise InputError(f"Unknown provider {plan.provider!r}. {suggest(plan.provider, PRECISIONS)}")
        if plan.precision not in (offered := PRECISIONS[plan.provider]):
            raise InputError(
                f"Exports for the {plan.provider} provider run in {' or '.join(offered)}, not {plan.precision}. "
                f"Give --precision {offered[0]}, or use the torch backend."
            )
        return plan

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        return replace(cls(**stored), batch=Range(**stored["batch"]), length=Range(**stored["length"]))


def default_precision(provider: str) -> str:
    return PRECISIONS[provider][0]


def read_plan(plan: str | Path) -> Plan:
    """A TOML file, or the name of a shipped plan."""
    file = _locate(Path(plan).expanduser())
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the plan {file}: {reason_of(error)}. Repair that file.") from error
    with located(f"In the plan {file}"):
        found = parse(Plan, table)
    return found.changed()


def shipped_plans() -> dict[str, Path]:
    return {file.stem: file for file in sorted(next(filter(Path.is_dir, SHIPPED)).glob("*.toml"))}


def _locate(path: Path) -> Path:
    shipped = shipped_plans()
    name = path.as_posix().removeprefix("export/").removesuffix(".toml")
    if not path.is_file() and name not in shipped:
        raise InputError(f"There is no plan {str(path)!r}. Name a TOML file, or one of: {', '.join(shipped)}.")
    return path if path.is_file() else shipped[name]
