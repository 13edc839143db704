"""All that decides a vector besides the row."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

import xxhash

Precision = Literal["fp32", "bf16", "fp16", "nf4", "int8", "fp8"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
Long = Literal["cut", "windows"]
MOST_TOKENS = 8192
MOST_WINDOWS = 32  # of one row; the rest of its text is cut
WINDOW_OVERLAP = 0.25  # the share of a window's text that the one before it holds too
CHAT = "chat"  # as a template: one user turn of the model's own chat format, with the generation prompt

SCHEMES = {
    "nf4": "bitsandbytes NF4, double quantization, bf16 compute",
    "int8": "int8 weights and activations, row scales, bf16 elsewhere",
    "fp8": "e4m3 weights and activations, row scales, bf16 elsewhere",
}


@dataclass(frozen=True)
class Recipe:
    """The weights, prompt, precision and preprocessing that a model's vectors are computed with."""

    family: str
    revision: int  # the family's code version, under the name that stores and fingerprints hold
    weights: str  # REPO@COMMIT, or the digest of a folder
    template: str
    precision: str
    max_tokens: int
    image: dict[str, Any] = field(default_factory=dict)  # overrides of the checkpoint's image preprocessing
    quantization: str | None = None
    unquantized: list[str] = field(default_factory=list)
    adapter: str | None = None  # the digest of a LoRA adapter over the weights
    pipeline_prompt: bool | None = None  # set where a sentence pipeline does more with a prompt than prepend it
    lowercase: bool | None = None  # set where a preset lowercases texts
    long: str | None = None  # "windows", or None where a long text is cut
    max_windows: int | None = None
    window_overlap: float | None = None

    def with_long(self, long: str | None) -> "Recipe":
        """The same recipe with this way to treat a text past the limit. None keeps the one that it has."""
        if long in (None, self.long):
            return self
        if long == "cut":
            return replace(self, long=None, max_windows=None, window_overlap=None)
        return replace(self, long=long, max_windows=MOST_WINDOWS, window_overlap=WINDOW_OVERLAP)

    @property
    def code_version(self) -> int:
        return self.revision

    def to_json(self) -> dict[str, Any]:
        """The fields that are set. Omitting the rest lets us add a field and keep users' fingerprints."""
        return {name: value for name, value in asdict(self).items() if value not in (None, [], {})}

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.to_json(), sort_keys=True).encode())

    def changes_from(self, old: "Recipe") -> list[str]:
        """A phrase for each field that differs from an older recipe."""
        before = asdict(old)
        return [f"{name} {before[name]!r} -> {now!r}" for name, now in asdict(self).items() if now != before[name]]
