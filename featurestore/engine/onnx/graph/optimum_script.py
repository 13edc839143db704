"""Runs in Optimum's environment, beside transformers 4: it can import nothing of ours."""

import argparse
from pathlib import Path
from typing import Any

import transformers
from optimum.exporters.onnx import export, model_configs
from optimum.exporters.tasks import TasksManager
from optimum.onnxruntime import AutoOptimizationConfig, ORTOptimizer
from optimum.onnxruntime.utils import ORTConfigManager

# Optimum exports these models with both towers in one graph, so each tower is loaded as a model by itself.
TOWERS = {
    ("siglip", "text"): ("SiglipTextModel", "SiglipTextOnnxConfig", "pooler_output"),
    ("siglip", "image"): ("SiglipVisionModel", "SiglipVisionModelOnnxConfig", "pooler_output"),
    ("clip", "text"): ("CLIPTextModelWithProjection", "CLIPTextWithProjectionOnnxConfig", "text_embeds"),
    ("clip", "image"): ("CLIPVisionModelWithProjection", "CLIPVisionModelOnnxConfig", "image_embeds"),
}


def load(source: str, tower: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """The network, and Optimum's description of its graph."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    if (config.model_type, tower) not in TOWERS:
        network = transformers.AutoModel.from_pretrained(source, trust_remote_code=trust_remote_code)
        describe = TasksManager.get_exporter_config_constructor(
            "onnx", network, task="feature-extraction", library_name="transformers"
        )
        return network, describe(network.config)
    network_class, description_class, projected = TOWERS[config.model_type, tower]
    own = config.text_config if tower == "text" else config.vision_config
    own.projection_dim = getattr(config, "projection_dim", None)
    outputs = {"last_hidden_state": {0: "batch_size", 1: "sequence_length"}, projected: {0: "batch_size"}}
    if config.model_type == "clip":  # names go by position, and CLIP gives its projection first
        outputs = dict(reversed(outputs.items()))
    describe = type(description_class, (getattr(model_configs, description_class),), {"outputs": outputs})
    return getattr(transformers, network_class).from_pretrained(source, config=own), describe(own)


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, kind in (("source", str), ("tower", str), ("opset", int), ("folder", Path)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--fuse", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    asked = parser.parse_args()

    network, description = load(asked.source, asked.tower, asked.trust_remote_code)
    export(network.eval(), description, asked.folder / "model.onnx", asked.opset)
    if network.config.model_type in ORTConfigManager._conf:  # its optimizer refuses the others
        options = AutoOptimizationConfig.with_optimization_level("O2" if asked.fuse else "O1")
        options.disable_shape_inference = True
        ORTOptimizer([asked.folder / "model.onnx"], network.config).optimize(options, asked.folder, file_suffix="")


if __name__ == "__main__":
    main()
