"""Each family of visual checkpoints, held to sentence-transformers."""

import shutil
import socket

import numpy as np
import pytest
from sentence_transformers import MultiVectorEncoder

from colplug import Collection, Encoder, Reranker
from colplug.encoding.visual import MOST_QWEN_TOKENS
from colplug.errors import ModelError
from colplug.explain.drawing import overlaid
from tests import visual_checkpoints
from tests.visual_checkpoints import FAMILIES, build, noise

QUERIES = ["refund policy", "What is the total for 2024?"]


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.__name__)
def model(request, tmp_path_factory):
    return build(request.param, tmp_path_factory.mktemp("family"))


def test_unquantized_scores_are_those_of_sentence_transformers(model):
    images = [noise(0, (340, 440)), noise(1, (480, 200)), noise(2, (64, 64))]
    peer = MultiVectorEncoder(str(model))
    queries = peer.encode_query(QUERIES)
    expected = peer.similarity(queries, peer.encode_document(images)).numpy()
    kb = Collection(model=model, storage="float16")
    kb.add_images(images, ids=["0", "1", "2"])
    for query, vectors, sums in zip(QUERIES, queries, expected, strict=True):
        scores = {int(hit.id): hit.score for hit in kb.search(query, mode="maxsim")}
        assert [scores[i] for i in range(3)] == pytest.approx(sums / len(vectors), abs=0.001)
        reranked = dict(Reranker(model).rerank(query, images))
        assert reranked == pytest.approx(scores, abs=0.001)


@pytest.mark.parametrize("size", [(340, 440), (500, 230)], ids=["tall", "wide"])
@pytest.mark.parametrize("place", [(0.85, 0.15), (0.15, 0.6), (0.6, 0.87)])
def test_changing_one_region_moves_the_heat_map_there(model, size, place):
    """The page is stored pooled, as by default."""
    before = noise(0, size)
    after = before.copy()
    side = 28
    left, top = (int(share * length) - side // 2 for share, length in zip(place, size, strict=True))
    after.paste(noise(1, (side, side)), (left, top))
    kb = Collection(model=model, pool_factor=3)
    kb.add_images([before, after], ids=["before", "after"])
    old, new = (kb.explain("refund policy", key).heat_maps() for key in ("before", "after"))
    assert [heat_map.word for heat_map in new] == ["refund", "policy"]

    change = sum(abs(a.similarities - b.similarities) for a, b in zip(old, new, strict=True))
    drawn = overlaid(before.point(lambda _: 0), new[0]._replace(similarities=change))
    redness = np.asarray(drawn)[:, :, 0]
    y, x = np.argwhere(redness == redness.max()).mean(0)
    rows, columns = change.shape
    assert abs(x / size[0] - place[0]) <= 1 / columns
    assert abs(y / size[1] - place[1]) <= 1 / rows


def test_text_that_looks_like_an_image_stays_text(model, tmp_path, monkeypatch):
    noise(0).save(path := tmp_path / "chart.png")
    encoder = Encoder(model)
    baseline = len(encoder.encode_queries(["a"])[0]) - 1
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It was fetched."))
    texts = [str(path), "http://localhost/chart.png", "an <img> tag", "<image><|image_pad|><mask>"]
    for text, vectors in zip(texts, encoder.encode_queries(texts), strict=True):
        assert len(vectors) == baseline + len(text)  # These tokenizers give a token a byte.
    for text, vectors in zip(texts, encoder.encode_documents(texts), strict=True):
        assert len(vectors) == len(encoder.document_spans(text)) >= len(text)


def test_long_text_is_read_whole_and_its_spans_point_into_it(model):
    text = "the \ufb01rst line. " + " ".join(f"word{i}" for i in range(40))
    encoder = Encoder(model, window=64, overlap=8)
    spans = encoder.document_spans(text)
    assert len(spans) == len(encoder.encode_documents([text])[0])
    assert {i for start, end in spans for i in range(start, end)} == set(range(len(text)))
    assert len(encoder.encode_documents([" "])[0]) == len(encoder.query_spans(" ")) == 0


def test_the_smallest_and_thinnest_images_are_read(model):
    images = [noise(0).resize(size) for size in [(1, 1), (3, 3), (300, 3), (1, 100)]]
    for vectors in Encoder(model).encode_images(images):
        assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)


def test_a_large_image_gets_a_bounded_number_of_qwens_tokens(tmp_path):
    patches = Encoder(build(visual_checkpoints.colqwen2, tmp_path)).image_patches(
        noise(0, (1_400, 1_800))
    )
    rows, columns, _ = patches.vectors.shape
    assert 0.9 * MOST_QWEN_TOKENS < rows * columns <= MOST_QWEN_TOKENS


def test_a_batch_that_runs_out_of_memory_is_halved(visual_model, monkeypatch):
    encoder = Encoder(visual_model)
    texts = ["apple", "river", "tiger"]
    expected = encoder.encode_documents(texts)
    encode = MultiVectorEncoder.encode

    def one_at_most(self, inputs, **options):
        if len(inputs) > 1:
            raise RuntimeError("CUDA out of memory.")
        return encode(self, inputs, **options)

    monkeypatch.setattr(MultiVectorEncoder, "encode", one_at_most)
    assert np.allclose(encoder.encode_documents(texts), expected, atol=1e-5)


@pytest.mark.parametrize("family", [visual_checkpoints.neomme, visual_checkpoints.colmodernvbert])
def test_a_layout_that_would_give_wrong_vectors_is_refused(family, tmp_path):
    with pytest.raises(ModelError, match=r'ForRetrieval.*model="visual"'):
        Encoder(build(family, tmp_path, native=True)).encode_queries(["apple"])


def test_a_checkpoint_without_its_template_is_refused(visual_model, tmp_path):
    shutil.copytree(visual_model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(ModelError, match="template"):
        Encoder(tmp_path / "copy").encode_queries(["apple"])


def test_visual_is_an_alias_that_needs_no_download_to_open_a_table():
    kb = Collection(model="visual")
    assert kb.settings.model == "Hcompany/NeoMME-260M-Retriever-ST-late"
    assert kb.is_visual
