"""Has transformers make our 8-bit layers as their weights arrive, so the unquantized model is never in memory."""

from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import get_module_from_name
from transformers.utils.quantization_config import QuantizationConfigMixin

from featurestore.models.quantization.row_scaled import RowScaledLinear, quantize_linears, quantize_weight

METHOD = "fstore_row_scaled"


class RowScaledConfig(QuantizationConfigMixin):
    def __init__(self, precision: str, unquantized: list[str]) -> None:
        self.quant_method = METHOD
        self.precision = precision
        self.unquantized = unquantized


class QuantizeRows(ConversionOps):
    """Turns a weight, as it is read, into 8-bit codes and their scales."""

    def convert(self, weights: dict[str, list[torch.Tensor]], model: Any, **_: Any) -> dict[str, torch.Tensor]:
        converted: dict[str, torch.Tensor] = {}
        for name, [weight] in weights.items():
            layer, _leaf = get_module_from_name(model, name)
            if weight.shape != layer.weight.shape:  # transformers leaves this check to the quantizer
                raise ValueError(f"{name} is misshapen")
            codes, scales = quantize_weight(weight, layer.precision)
            converted |= {name: codes, name.removesuffix("weight") + "scales": scales}
        return converted


@register_quantizer(METHOD)
class RowScaledQuantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        quantize_linears(model, self.quantization_config.precision, self.quantization_config.unquantized)

    def param_needs_quantization(self, model: Any, name: str, **_: Any) -> bool:
        layer, leaf = get_module_from_name(model, name)
        return isinstance(layer, RowScaledLinear) and leaf == "weight"

    def get_quantize_ops(self) -> QuantizeRows:
        return QuantizeRows()

    def is_serializable(self) -> bool:
        return False
