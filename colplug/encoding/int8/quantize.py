"""Turns a loaded BERT or ModernBERT into the arrays that `Int8Network` runs on.

A few input channels of each linear layer are far larger than the rest, and would use up a token's
8 bits. So each channel is centred on its mean over some sample text, and scaled to share its range
evenly with the weights that it meets. Both changes are folded into the weights and the bias.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from colplug.encoding.int8.kernels import Linear
from colplug.encoding.int8.network import LINEAR_MAPS
from colplug.encoding.torch_network import TorchNetwork
from colplug.encoding.windows import Window
from colplug.simd.tiles import float_panels, int8_panels
from colplug.utils.arrays import Array, Floats

_EVERYWHERE = 1 << 30


def quantize(
    network: TorchNetwork, samples: Sequence[Window], positions: int
) -> dict[str, Array] | None:
    """The arrays, or `None` for an architecture that the kernels do not cover."""
    model = network.backbone
    config, hidden = model.config, model.config.hidden_size
    describe = {"bert": _describe_bert, "modernbert": _describe_modernbert}.get(config.model_type)
    if not describe or hidden // config.num_attention_heads % 16 or config.intermediate_size % 16:
        return None
    layers, norms, arrays = describe(model, positions)
    inputs = _observe_inputs(network, [maps[0] for layer in layers for maps in layer], samples)
    for name, per_layer in zip(LINEAR_MAPS, zip(*layers, strict=True), strict=True):
        parts = zip(*(_quantize_map(maps, *inputs[maps[0]]) for maps in per_layer), strict=True)
        arrays |= {f"{name}.{f}": np.stack(p) for f, p in zip(Linear._fields, parts, strict=True)}
    # A head of linear layers is one affine map. One that is not fails the check against float32.
    with torch.inference_mode():
        images = network.project(torch.cat([torch.zeros(1, hidden), torch.eye(hidden)])).numpy()
    return arrays | {
        "head": float_panels(images[1:] - images[0]),
        "head_bias": images[0],
        "norms": np.array([[_array(norm.weight), _bias(norm)] for norm in norms]),
        "heads": np.array(config.num_attention_heads),
        "epsilon": np.array(norms[0].eps),
    }


_Description = tuple[list[list[list[Any]]], list[Any], dict[str, Array]]
"""Each layer's four maps (as lists of modules that share an input), the norms, and other arrays."""


def _describe_bert(model: Any, positions: int) -> _Description:
    embeddings, layers, norms = model.embeddings, [], [model.embeddings.LayerNorm]
    for layer in model.encoder.layer:
        heads, mix = layer.attention.self, layer.attention.output
        qkv = [heads.query, heads.key, heads.value]
        layers.append([qkv, [mix.dense], [layer.intermediate.dense], [layer.output.dense]])
        norms += [mix.LayerNorm, layer.output.LayerNorm]
    places = embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]
    arrays: dict[str, Array] = {
        "words": _array(embeddings.word_embeddings.weight).astype(np.float16),
        "positions": _array(places[:positions]),
        "rotary": np.zeros((0, 0, 0), np.float32),
        "kinds": np.zeros(len(layers), np.int64),
        "reach": np.full(len(layers), _EVERYWHERE, np.int64),
    }
    return layers, norms, arrays


def _describe_modernbert(model: Any, positions: int) -> _Description:
    layers = [[[x.attn.Wqkv], [x.attn.Wo], [x.mlp.Wi], [x.mlp.Wo]] for x in model.layers]
    norms = [norm for layer in model.layers for norm in (layer.attn_norm, layer.mlp_norm)]
    tables = []
    kinds = sorted(set(model.config.layer_types))
    for kind in kinds:
        cos, sin = model.rotary_emb(torch.zeros(1), torch.arange(positions)[None], kind)
        tables.append(_array(torch.cat([cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0]], 1)))
    local = np.array(model.config.layer_types) == "sliding_attention"
    arrays: dict[str, Array] = {
        "words": _array(model.embeddings.tok_embeddings.weight).astype(np.float16),
        "positions": np.zeros(0, np.float32),
        "rotary": np.array(tables),
        "kinds": np.array([kinds.index(kind) for kind in model.config.layer_types], np.int64),
        "reach": np.where(local, model.config.sliding_window, _EVERYWHERE).astype(np.int64),
    }
    return layers, [model.embeddings.norm, *norms[1:], model.final_norm], arrays


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().numpy()


def _bias(module: Any) -> Floats:
    return np.zeros(len(module.weight), np.float32) if module.bias is None else _array(module.bias)


def _observe_inputs(
    network: TorchNetwork, modules: list[Any], samples: Sequence[Window]
) -> dict[Any, tuple[Floats, Floats]]:
    """The mean of each module's input channels, and their greatest distance from it."""
    seen: dict[Any, list[Floats]] = {module: [] for module in modules}

    def record(module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        x = arguments[0].flatten(0, -2)
        seen[module].append(_array(torch.stack([x.mean(0), x.amin(0), x.amax(0)])))

    hooks = [module.register_forward_pre_hook(record) for module in modules]
    for window in samples:
        network.run([window])
    for hook in hooks:
        hook.remove()
    ranges = {}
    for module, records in seen.items():
        means, lows, highs = np.stack(records, axis=1)
        mean = means.mean(0)
        ranges[module] = mean, np.maximum(highs.max(0) - mean, mean - lows.min(0))
    return ranges


def _quantize_map(modules: list[Any], shift: Floats, reach: Floats) -> Linear:
    weight = np.concatenate([_array(module.weight) for module in modules])
    bias = np.concatenate([_bias(module) for module in modules])
    # A channel that was quiet in the samples may not be in other text, so none counts as small.
    reach = np.maximum(reach, max(float(np.median(reach)), 1e-6))
    smooth = np.sqrt(np.maximum(np.abs(weight).max(0), 1e-6) / reach)
    panels, steps = int8_panels(weight / smooth)
    return Linear(shift, smooth, panels, steps, bias + (weight * shift).sum(1))
