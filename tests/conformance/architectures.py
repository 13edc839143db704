"""The text, image and vision-language architectures in transformers' auto mappings."""

import inspect

import transformers as tf
from transformers.models.auto import modeling_auto

# The class that a checkpoint is saved with comes from the first of these mappings that has its type.
PUBLISHED_AS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "MODEL_FOR_MASKED_LM",
    "MODEL_FOR_CAUSAL_LM",
    "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION",
    "MODEL_FOR_IMAGE_CLASSIFICATION",
    "MODEL",
)
MAPPINGS = {
    name.removesuffix("_MAPPING_NAMES"): mapping
    for name, mapping in vars(modeling_auto).items()
    if name.startswith("MODEL_") and name.endswith("_MAPPING_NAMES")
}
SPEECH = ("SPEECH_SEQ_2_SEQ", "TEXT_TO_WAVEFORM", "TEXT_TO_SPECTROGRAM", "CTC")


def model_types():
    """Every type that any auto class maps, whatever it takes."""
    return sorted({model_type for mapping in MAPPINGS.values() for model_type in mapping})


def published_class(model_type):
    """The class that checkpoints of this type are usually saved with: with a task's head, where there is one."""
    mappings = [MAPPINGS[name] for name in (*PUBLISHED_AS, *MAPPINGS)]
    names = next(mapping[model_type] for mapping in mappings if model_type in mapping)
    name = names if isinstance(names, str) else names[0]
    return getattr(tf, name)


def parameters(network):
    return inspect.signature(network.forward).parameters


def kind_of(model_type):
    """`text`, `image`, `dual` or `joint`; None for speech, video, time series and the like."""
    network = published_class(model_type)
    declared = network.input_modalities
    modalities = {declared} if isinstance(declared, str) else set(declared)
    takes = parameters(network)
    if model_type in MAPPINGS["MODEL_FOR_IMAGE_TEXT_TO_TEXT"] and "image" in modalities:
        return "joint"
    is_speech = any(model_type in MAPPINGS[f"MODEL_FOR_{task}"] for task in SPEECH)
    if "image" not in modalities and "pixel_values" in takes and "text" in modalities:
        modalities.add("image")  # it keeps the default, or declares only its video
    if "image" not in modalities and (is_speech or modalities - {"text"}):
        return None
    if hasattr(network, "get_text_features") and hasattr(network, "get_image_features"):
        return "dual"
    if "input_ids" in takes:
        return "joint" if "pixel_values" in takes else "text"
    if "image" in modalities or "pixel_values" in takes:
        return "image"
    return "text" if model_type in MAPPINGS["MODEL_FOR_MASKED_LM"] else None
