"""ColBERTv2 on the general CPU runtimes, OpenVINO and ONNX Runtime, at each setting worth trying.

They are given colplug's own windows of token ids, so every system reads the same tokens. The
exported and quantized graphs are kept in the benchmarks' cache.
"""

import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.vector_cache import CACHE
from colplug.encoding.calibration_texts import CALIBRATION_PASSAGES, CALIBRATION_QUERIES
from colplug.encoding.checkpoint import DEFAULT_MODEL, locate
from colplug.encoding.protocol import DEFAULT_OVERLAP, DEFAULT_WINDOW
from colplug.encoding.runtime import Loader
from colplug.encoding.windows import Splitter, Task, Window, WindowSize
from colplug.utils.arrays import Array, TokenVectors
from colplug.utils.cores import cores

GRAPHS = CACHE / "graphs"
QUERY_TOKENS = 32
BATCH_SIZES = (1, 4)  # Larger batches only add padding.
_WINDOW_SIZE = WindowSize(DEFAULT_WINDOW, DEFAULT_OVERLAP)

type Graph = Callable[[dict[str, Array]], Array]
"""(batch, tokens) ids and a mask, to (batch, tokens, dimension) unit vectors."""


class Runtime:
    """One compiled graph behind `Encoder`'s two methods. It runs `streams` batches at a time."""

    def __init__(
        self, splitter: Splitter, graph: Graph, streams: int = 1, batch_size: int = 1
    ) -> None:
        self._splitter = splitter
        self._graph = graph
        self._streams = streams
        self._batch_size = batch_size

    def encode_query(self, text: str) -> TokenVectors:
        return self._run(_windows(self._splitter, [text], "query"))[0]

    def encode_documents(self, texts: Sequence[str]) -> list[TokenVectors]:
        """The vectors of passages that each fit one window. Batches hold similar lengths."""
        windows = _windows(self._splitter, texts, "document")
        order = np.argsort([-len(window.ids) for window in windows])
        starts = range(0, len(order), self._batch_size)
        batches = [[windows[i] for i in order[at : at + self._batch_size]] for at in starts]
        with ThreadPoolExecutor(self._streams) as pool:
            found = [vectors for batch in pool.map(self._run, batches) for vectors in batch]
        return [found[place] for place in np.argsort(order)]

    def _run(self, windows: list[Window]) -> list[TokenVectors]:
        outputs = zip(self._graph(_inputs(windows)), windows, strict=True)
        return [vectors[: len(window.ids)][window.kept] for vectors, window in outputs]


def runtimes(goal: str) -> Iterator[tuple[str, Runtime]]:
    """Each runtime at each setting for a `goal`: one "query", many "queries", or "passages"."""
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("Install OpenVINO and NNCF without their telemetry: docs/benchmarks.md.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    loader = Loader(locate(DEFAULT_MODEL, None, False), "cpu")
    _prepare_graphs(loader)
    compilers = {
        "OpenVINO, int8": lambda streams: _openvino("nncf.xml", streams, goal != "passages"),
        "ONNX Runtime, int8": lambda streams: _onnx_runtime("dynamic.onnx", streams),
    }
    if "BF16" in _openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        compilers["OpenVINO, bfloat16"] = lambda streams: _openvino("float32.onnx", streams, False)
    stream_counts = {"query": [1], "queries": [cores()], "passages": sorted({1, cores()})}[goal]
    for name, compile_graph in compilers.items():
        for streams in stream_counts:
            graph = compile_graph(streams)
            if goal != "passages":
                yield name, Runtime(loader.splitter, graph)
                continue
            for size in BATCH_SIZES:
                label = f"{name}, {streams} at a time in batches of {size}"
                yield label, Runtime(loader.splitter, graph, streams, size)


def _windows(splitter: Splitter, texts: Sequence[str], task: Task) -> list[Window]:
    return [windows[0] for windows in splitter.split(texts, task, _WINDOW_SIZE)]


def _inputs(windows: list[Window]) -> dict[str, Array]:
    """One padded batch, whose longest window comes first."""
    ids = np.zeros((len(windows), len(windows[0].ids)), np.int64)
    mask = np.zeros_like(ids)
    for row, window in enumerate(windows):
        ids[row, : len(window.ids)] = window.ids
        mask[row, : window.attended] = 1
    return {"ids": ids, "mask": mask}


def _openvino_core() -> Any:
    import openvino

    return openvino.Core()


def _openvino(file: str, streams: int, for_queries: bool) -> Graph:
    """Queries of the usual length get a graph of that fixed shape, which is quicker."""
    core = _openvino_core()
    hint = "LATENCY" if streams == 1 else "THROUGHPUT"
    settings = {"PERFORMANCE_HINT": hint, "NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": cores()}
    model = core.read_model(GRAPHS / file)
    any_shape = usual_shape = core.compile_model(model, "CPU", settings)
    if for_queries:
        model.reshape({"ids": [1, QUERY_TOKENS], "mask": [1, QUERY_TOKENS]})
        usual_shape = core.compile_model(model, "CPU", settings)
    own = threading.local()

    def run(inputs: dict[str, Array]) -> Array:
        if not hasattr(own, "requests"):
            own.requests = any_shape.create_infer_request(), usual_shape.create_infer_request()
        return own.requests[inputs["ids"].shape == (1, QUERY_TOKENS)].infer(inputs)[0]

    return run


def _onnx_runtime(file: str, streams: int) -> Graph:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores() // streams
    session = onnxruntime.InferenceSession(GRAPHS / file, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _prepare_graphs(loader: Loader) -> None:
    GRAPHS.mkdir(parents=True, exist_ok=True)
    makers = {"float32.onnx": _export, "dynamic.onnx": _quantize_onnx, "nncf.xml": _quantize_nncf}
    for name, make in makers.items():
        if not (GRAPHS / name).exists():
            make(loader, GRAPHS / name)


def _export(loader: Loader, path: Path) -> None:
    """BERT is spelled out in its classic form, as ONNX Runtime fuses attention in no other."""
    import torch

    model = loader.float32().model
    config = model.backbone.config
    head_size = config.hidden_size // config.num_attention_heads

    def attend(heads: Any, states: Any, penalty: Any) -> Any:
        batch_and_tokens = states.size()[:-1]
        queries, keys, values = (
            linear(states).view(*batch_and_tokens, config.num_attention_heads, head_size)
            for linear in (heads.query, heads.key, heads.value)
        )
        scores = queries.permute(0, 2, 1, 3) @ keys.permute(0, 2, 3, 1) / head_size**0.5
        context = torch.softmax(scores + penalty, dim=-1) @ values.permute(0, 2, 1, 3)
        return context.permute(0, 2, 1, 3).reshape(*batch_and_tokens, config.hidden_size)

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.pipeline = model.pipeline

        def forward(self, ids: Any, mask: Any) -> Any:
            penalty = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -1e4
            states = model.backbone.embeddings(input_ids=ids)
            for layer in model.backbone.encoder.layer:
                context = attend(layer.attention.self, states, penalty)
                states = layer.feed_forward_chunk(layer.attention.output(context, states))
            return torch.nn.functional.normalize(model.project(states), dim=-1)

    sample = _inputs(_windows(loader.splitter, CALIBRATION_QUERIES[:2], "query"))
    axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        Network().eval(),
        tuple(map(torch.from_numpy, sample.values())),
        path,
        input_names=list(sample),
        dynamic_axes=dict.fromkeys(sample, axes),
        dynamo=False,
        opset_version=17,
    )


def _quantize_onnx(_: Loader, path: Path) -> None:
    """ONNX Runtime's recipe for BERT: fuse the graph, and then quantize it dynamically."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(GRAPHS / "float32.onnx"), "bert", opt_level=0)
    fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused.model, path, per_channel=True, reduce_range=True, extra_options=options)


def _quantize_nncf(loader: Loader, path: Path) -> None:
    """NNCF's preset for transformers, calibrated on the texts that colplug calibrates on."""
    import nncf
    import openvino

    windows = _windows(loader.splitter, CALIBRATION_QUERIES, "query")
    windows += _windows(loader.splitter, CALIBRATION_PASSAGES, "document")
    samples = nncf.Dataset([_inputs([window]) for window in windows])
    model = _openvino_core().read_model(GRAPHS / "float32.onnx")
    quantized = nncf.quantize(
        model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(windows)
    )
    openvino.save_model(quantized, path)
