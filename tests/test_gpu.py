"""Encoding on a CUDA GPU, held to float32 on the CPU. Without a GPU these are skipped."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from colplug import Encoder
from colplug.encoding import gate, runtime
from tests import checkpoints
from tests.visual_checkpoints import FAMILIES, build, noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU.")

TEXTS = ["apple banana, cherry!", "the tiger crossed a river", " ".join(checkpoints.WORDS * 30)]
MODELS = {
    "stanford": checkpoints.stanford,
    "modernbert": lambda folder: checkpoints.pylate(folder, modern=True, expansion=False),
    "embedding": checkpoints.embedding,
}


def cosine(found, expected):
    a, b = np.concatenate(found), np.concatenate(expected)
    return float(np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


@pytest.fixture(autouse=True)
def always_faster(monkeypatch):
    """A tiny model is no quicker in float16."""
    monkeypatch.setattr(gate, "is_quicker", lambda *_: True)
    yield
    runtime.forget_models()


@pytest.mark.parametrize("name", MODELS)
def test_text_is_encoded_in_float16_by_default(tmp_path, name):
    folder = MODELS[name](tmp_path)
    gpu = Encoder(folder)
    cpu = Encoder(folder, device="cpu", precision="float32")
    assert (gpu.device, gpu.precision) == ("cuda", "float16")
    assert cosine(gpu.encode_documents(TEXTS), cpu.encode_documents(TEXTS)) > 0.9999
    with ThreadPoolExecutor(8) as pool:
        queries = list(pool.map(lambda word: gpu.encode_queries([word])[0], checkpoints.WORDS))
    for found, expected in zip(queries, cpu.encode_queries(checkpoints.WORDS), strict=True):
        assert cosine([found], [expected]) > 0.9999


def test_batches_shrink_when_the_gpus_memory_runs_out(tmp_path):
    encoder = Encoder(checkpoints.stanford(tmp_path))
    texts = TEXTS[2:] * 200
    expected = encoder.encode_documents(texts)
    network = encoder._model.network

    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (8 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    network.batch_tokens = before = 8 * network.batch_tokens
    try:
        found = encoder.encode_documents(texts)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert network.batch_tokens < before
    assert cosine(found, expected) > 0.9999


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_images_are_encoded_in_bfloat16_by_default(tmp_path, family):
    folder = build(family, tmp_path)
    gpu = Encoder(folder)
    cpu = Encoder(folder, device="cpu")
    images = [noise(seed, (340 + 40 * seed, 440)) for seed in range(5)]
    assert (gpu.device, gpu.precision) == ("cuda", "bfloat16")
    assert cosine(gpu.encode_images(images), cpu.encode_images(images)) > 0.995
    assert cosine(gpu.encode_queries(TEXTS[:2]), cpu.encode_queries(TEXTS[:2])) > 0.995
