"""All that decides a vector besides the row."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash

PRECISIONS = ("fp32", "bf16", "fp16", "nf4", "int8", "fp8")
MOST_TOKENS = 8192
CHAT = "chat"  # as a template: one user turn of the model's own chat format, with the generation prompt

SCHEMES = {
    "nf4": "bitsandbytes NF4, double quantization, bf16 compute",
    "int8": "int8 weights and activations, row scales, bf16 elsewhere",
    "fp8": "e4m3 weights and activations, row scales, bf16 elsewhere",
}


@dataclass(frozen=True)
class Recipe:
    family: str
    revision: int  # of our code for that family
    weights: str  # REPO@COMMIT, or the digest of a folder
    template: str
    precision: str
    max_tokens: int
    image: dict[str, Any] = field(default_factory=dict)  # overrides of the checkpoint's image preprocessing
    quantization: str | None = None
    unquantized: list[str] = field(default_factory=list)
    adapter: str | None = None  # the digest of a LoRA adapter over the weights

    def to_json(self) -> dict[str, Any]:
        """Unset fields are left out, so that adding a field keeps the fingerprints that users have stored."""
        return {name: value for name, value in asdict(self).items() if value not in (None, [], {})}

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.to_json(), sort_keys=True).encode())

    def changes_from(self, old: "Recipe") -> list[str]:
        before = asdict(old)
        return [f"{name} {before[name]!r} -> {now!r}" for name, now in asdict(self).items() if now != before[name]]
