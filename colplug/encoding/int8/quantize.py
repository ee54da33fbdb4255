"""Turns a loaded BERT, XLM-R or ModernBERT into the arrays that `Int8Network` runs on.

A few input channels of each linear layer are far larger than the rest, and would use up a token's
8 bits. So each channel is centred on its mean over some sample text, and scaled to share its range
evenly with the weights that it meets. Both changes are folded into the weights and the bias.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from colplug.encoding.calibration_texts import CALIBRATION_PASSAGES, CALIBRATION_QUERIES
from colplug.encoding.int8.arrays import LINEAR_MAPS, Linear
from colplug.encoding.protocol import DEFAULT_WINDOW
from colplug.encoding.reference import ReferenceModel
from colplug.encoding.torch_network import TorchNetwork
from colplug.encoding.windows import Splitter, Window, WindowSize
from colplug.simd.float_tiles import float_panels
from colplug.simd.panels import LANES, int8_panels
from colplug.utils.arrays import Array, Floats

_WHOLE_WINDOW = 1 << 30  # The attention window of a layer that attends to every token.
_TINY = 1e-6

_LinearMap = list[Any]
"""Linear modules that share an input, and are run as one with their outputs side by side."""


class _Backbone(NamedTuple):
    """A backbone's parts, in the order that the kernel uses them."""

    layers: list[list[_LinearMap]]  # Each layer's maps, in the order of `LINEAR_MAPS`.
    norms: list[Any]
    arrays: dict[str, Array]  # The embeddings, and how each layer attends.


class _InputStatistics(NamedTuple):
    """What the calibration texts put into each input channel of a linear map."""

    mean: Floats
    activation_range: Floats  # The greatest distance from the mean.


def quantize(network: TorchNetwork, splitter: Splitter, positions: int) -> dict[str, Array] | None:
    """The arrays, or `None` for an architecture that the kernels do not cover."""
    model = network.model.backbone
    describe = _describer(model)
    if describe is None:
        return None
    backbone = describe(model, positions)
    first_modules = [linear_map[0] for layer in backbone.layers for linear_map in layer]
    inputs = _observe_inputs(network, first_modules, _calibration_windows(splitter))

    arrays = backbone.arrays | _head_arrays(network.model)
    for index, name in enumerate(LINEAR_MAPS):
        maps = [layer[index] for layer in backbone.layers]
        quantized = [_quantize_map(linear_map, inputs[linear_map[0]]) for linear_map in maps]
        for field in Linear._fields:
            arrays[f"{name}.{field}"] = np.stack([getattr(each, field) for each in quantized])
    return arrays | {
        "norms": np.array([[_array(norm.weight), _bias(norm)] for norm in backbone.norms]),
        "heads": np.array(model.config.num_attention_heads),
        "epsilon": np.array(backbone.norms[0].eps),
    }


def _describer(model: Any) -> Callable[[Any, int], _Backbone] | None:
    """The function that takes this backbone apart, if the kernels cover it."""
    describers = {
        "bert": _describe_bert,
        "roberta": _describe_bert,
        "xlm-roberta": _describe_bert,
        "modernbert": _describe_modernbert,
    }
    config = model.config
    # A checkpoint's own code may use one of these names for other modules.
    is_stock = type(model).__module__.startswith("transformers.models.")
    if not is_stock or config.model_type not in describers:
        return None
    head_size = config.hidden_size // config.num_attention_heads
    if head_size % LANES or config.intermediate_size % LANES:
        return None
    return describers[config.model_type]


def _describe_bert(model: Any, positions: int) -> _Backbone:
    embeddings = model.embeddings
    layers = []
    norms = [embeddings.LayerNorm]
    for layer in model.encoder.layer:
        attention = layer.attention
        qkv = [attention.self.query, attention.self.key, attention.self.value]
        layers.append(
            [qkv, [attention.output.dense], [layer.intermediate.dense], [layer.output.dense]]
        )
        norms += [attention.output.LayerNorm, layer.output.LayerNorm]
    # RoBERTa and XLM-R differ from BERT only in counting positions from after the padding token.
    first = embeddings.padding_idx + 1 if hasattr(embeddings, "padding_idx") else 0
    position_vectors = embeddings.position_embeddings.weight[first : first + positions]
    arrays: dict[str, Array] = {
        "words": _array(embeddings.word_embeddings.weight).astype(np.float16),
        "positions": _array(position_vectors + embeddings.token_type_embeddings.weight[0]),
        "rotary": np.zeros((0, 0, 0), np.float32),
        "rotary_kinds": np.zeros(len(layers), np.int64),
        "attention_windows": np.full(len(layers), _WHOLE_WINDOW, np.int64),
    }
    return _Backbone(layers, norms, arrays)


def _describe_modernbert(model: Any, positions: int) -> _Backbone:
    layers = [
        [[layer.attn.Wqkv], [layer.attn.Wo], [layer.mlp.Wi], [layer.mlp.Wo]]
        for layer in model.layers
    ]
    norms = [norm for layer in model.layers for norm in (layer.attn_norm, layer.mlp_norm)]
    norms[0] = model.embeddings.norm  # The first layer has no norm of its own before attention.
    norms.append(model.final_norm)

    layer_types = model.config.layer_types
    kinds = sorted(set(layer_types))
    is_local = np.array(layer_types) == "sliding_attention"
    attention_windows = np.where(is_local, model.config.sliding_window, _WHOLE_WINDOW)
    arrays: dict[str, Array] = {
        "words": _array(model.embeddings.tok_embeddings.weight).astype(np.float16),
        "positions": np.zeros(0, np.float32),
        "rotary": np.array([_rotary_table(model, kind, positions) for kind in kinds]),
        "rotary_kinds": np.array([kinds.index(kind) for kind in layer_types], np.int64),
        "attention_windows": attention_windows.astype(np.int64),
    }
    return _Backbone(layers, norms, arrays)


def _rotary_table(model: Any, layer_type: str, positions: int) -> Floats:
    """(positions, head size): the cosines, then the sines. transformers repeats each of them."""
    cosines, sines = model.rotary_emb(torch.zeros(1), torch.arange(positions)[None], layer_type)
    half = cosines.shape[-1] // 2
    return _array(torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1))


def _head_arrays(model: ReferenceModel) -> dict[str, Array]:
    """The head as one affine map, if there is a head. One that is not affine fails the gate."""
    if not model.head and not model.truncate_dim:
        return {}
    hidden = model.backbone.config.hidden_size
    with torch.inference_mode():
        images = model.project(torch.cat([torch.zeros(1, hidden), torch.eye(hidden)])).numpy()
    bias = images[0]
    return {"head": float_panels(images[1:] - bias), "head_bias": bias}


def _calibration_windows(splitter: Splitter) -> list[Window]:
    size = WindowSize(DEFAULT_WINDOW, overlap=0)
    queries = splitter.split(CALIBRATION_QUERIES, "query", size)
    passages = splitter.split(CALIBRATION_PASSAGES, "document", size)
    return [window for windows in queries + passages for window in windows]


def _observe_inputs(
    network: TorchNetwork, modules: list[Any], windows: Sequence[Window]
) -> dict[Any, _InputStatistics]:
    """Run the windows in float32, and watch what goes into each module."""
    records: dict[Any, list[Floats]] = {module: [] for module in modules}

    def record(module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        inputs = arguments[0].flatten(0, -2)
        summary = torch.stack([inputs.mean(0), inputs.amin(0), inputs.amax(0)])
        records[module].append(_array(summary))

    hooks = [module.register_forward_pre_hook(record) for module in modules]
    for window in windows:  # One at a time, so that no padding is observed.
        network.run([window])
    for hook in hooks:
        hook.remove()

    statistics = {}
    for module, summaries in records.items():
        means, lows, highs = np.stack(summaries, axis=1)
        mean = means.mean(0)
        activation_range = np.maximum(highs.max(0) - mean, mean - lows.min(0))
        statistics[module] = _InputStatistics(mean, activation_range)
    return statistics


def _quantize_map(linear_map: _LinearMap, inputs: _InputStatistics) -> Linear:
    weight = np.concatenate([_array(module.weight) for module in linear_map])
    bias = np.concatenate([_bias(module) for module in linear_map])
    # A channel that was quiet in the samples may not be in other text, so none counts as small.
    typical_range = max(float(np.median(inputs.activation_range)), _TINY)
    activation_range = np.maximum(inputs.activation_range, typical_range)
    weight_range = np.maximum(np.abs(weight).max(0), _TINY)
    smooth = np.sqrt(weight_range / activation_range)
    panels, steps = int8_panels(weight / smooth)
    return Linear(inputs.mean, smooth, panels, steps, bias + (weight * inputs.mean).sum(1))


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().numpy()


def _bias(module: Any) -> Floats:
    return np.zeros(len(module.weight), np.float32) if module.bias is None else _array(module.bias)
