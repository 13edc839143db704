"""Which models can be exported."""

from featurestore.errors import ModelError
from featurestore.models.settings import ModelSettings


def check_exportable(settings: ModelSettings) -> None:
    if settings.traits.generative or "joint" in settings.traits.towers:
        raise ModelError(
            f"{settings.name} is a generative model, and only encoders run on ONNX Runtime or TensorRT. "
            "For the 4-bit path, use `fstore materialize --backend torch --precision nf4`."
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
