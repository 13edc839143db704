"""Which models can be exported, and their recipes in an export's precisions."""

from dataclasses import replace

from featurestore.engine.onnx.plans import INT8_SCHEME
from featurestore.errors import ModelError
from featurestore.models.settings import ModelSettings


def check_exportable(settings: ModelSettings) -> None:
    """Refuse a model that no export can run."""
    if settings.traits.generative or "joint" in settings.traits.towers:
        raise ModelError(
            f"{settings.name} is a generative model, and only encoders run on ONNX Runtime or TensorRT. "
            "For the 4-bit path, use `fstore materialize --backend torch --precision nf4`."
        )
    if settings.recipe.long:
        raise ModelError(
            f"{settings.name} embeds long texts in windows, which an export can't pool. "
            "Use --backend torch, or --long 'cut'."
        )
    if settings.adapter:
        raise ModelError(
            f"{settings.name} has an adapter, which isn't exported. Use --backend torch, or merge it into its base."
        )
    if settings.traits.quantization:
        raise ModelError(
            f"{settings.name}'s weights are quantized already, and can't be exported. Use --backend torch."
        )
    if settings.recipe.family == "any_sentence":
        raise ModelError(f"{settings.name} runs a pipeline of its own, which can't be exported. Use --backend torch.")


def in_precision(settings: ModelSettings, precision: str) -> ModelSettings:
    """The same model in a floating-point precision, or in ONNX Runtime's int8."""
    scheme, kept = (INT8_SCHEME, settings.traits.unquantized) if precision == "int8" else (None, [])
    recipe = replace(settings.recipe, precision=precision, quantization=scheme, unquantized=kept)
    return replace(settings, recipe=recipe)
