"""Sentence-transformers checkpoints: our engine runs their transformer, and their own modules pool it."""

from dataclasses import replace
from typing import Any

import torch

from featurestore.errors import ModelError
from featurestore.models.checkpoint import Checkpoint
from featurestore.models.prompts.template import lead
from featurestore.models.recipe import CHAT
from featurestore.models.traits import Traits
from featurestore.store.features.faults import default_prompt

# Modules that read nothing but the last layer's states, or the vector made from them.
PLAIN_MODULES = {"Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"}
PLAIN_SETTINGS = {"max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"}


def is_plain_pipeline(checkpoint: Checkpoint) -> bool:
    """Whether it is a text transformer at the root, followed by pooling modules."""
    modules = checkpoint.json("modules.json")
    first, *rest = modules
    settings = _transformer_settings(checkpoint)
    return (
        all(module["type"].startswith("sentence_transformers.") for module in modules)
        and (_class_name(first), first["path"]) == ("Transformer", "")
        and {_class_name(module) for module in rest} <= PLAIN_MODULES
        and {name for name, value in settings.items() if value} <= PLAIN_SETTINGS
        and settings.get("transformer_task", "feature-extraction") == "feature-extraction"
        and set(settings.get("modality_config", ["text"])) == {"text"}
    )


def lowercases(checkpoint: Checkpoint) -> bool:
    """Whether the pipeline lowercases texts before it tokenizes them."""
    return bool(_transformer_settings(checkpoint).get("do_lower_case"))


def with_pipeline(traits: Traits, checkpoint: Checkpoint) -> Traits:
    """A transformer's traits, with the defaults of the pipeline around it, if there is one."""
    if not checkpoint.json("modules.json") or "sentence" in traits.poolings:
        return traits
    limit = _transformer_settings(checkpoint).get("max_seq_length")
    limit = limit or checkpoint.json("tokenizer_config.json").get("model_max_length") or traits.token_limit
    return replace(
        traits,
        max_tokens=int(min(limit, traits.token_limit)),
        template=default_prompt(checkpoint.folder) + "{text}",
        poolings=[*traits.poolings, "sentence"],
        default_view="sentence",
        generative=False,
        precision=traits.precision if traits.quantization else None,
    )


class SentenceHead(torch.nn.Module):
    """The modules after the transformer, in float32."""

    def __init__(self, modules: list[Any], prompt_length: int, width: int | None) -> None:
        super().__init__()
        self.steps = torch.nn.Sequential(*modules)
        self.prompt_length = prompt_length
        self.width = width

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Any, template: str, device: torch.device) -> "SentenceHead | None":
        """Load the checkpoint's pooling modules, if it has any."""
        if not (listed := checkpoint.json("modules.json")):
            return None
        from sentence_transformers.sentence_transformer import modules

        if not is_plain_pipeline(checkpoint):
            raise ModelError(f"The modules of {checkpoint.source} have changed. Materialize it under a new name.")
        steps = [
            getattr(modules, _class_name(module)).load(str(checkpoint.folder), subfolder=module["path"])
            for module in listed[1:]
        ]
        prompt = "" if template == CHAT else lead(template)
        ids = tokenizer.encode(prompt) if prompt else []
        prompt_length = len(ids)
        if ids and ids[-1] in tokenizer.all_special_ids:
            prompt_length -= 1
        width = checkpoint.json("config_sentence_transformers.json").get("truncate_dim")
        return cls(steps, prompt_length, width).to(device, torch.float32).eval()

    @property
    def reads_ends_only(self) -> bool:
        """Whether it pools nothing but each row's first or last token."""
        poolings = [step for step in self.steps if type(step).__name__ == "Pooling"]
        if not all(step.include_prompt for step in poolings):
            return False
        return all(step.pooling_mode in ("cls", "lasttoken") for step in poolings)

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        features = {"token_embeddings": states.float(), "attention_mask": mask, "prompt_length": self.prompt_length}
        return self.steps(features)["sentence_embedding"][:, : self.width]


def _transformer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of the pipeline's first module. Early releases named the file after the architecture."""
    older = sorted(path.name for path in checkpoint.folder.glob("sentence_*_config.json"))
    return next(filter(None, map(checkpoint.json, ["sentence_bert_config.json", *older])), {})


def _class_name(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2]
