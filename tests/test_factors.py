"""Wide pages, stored as a basis of their own and each patch's weights on it."""

import json
import shutil

import lancedb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from colplug import Collection, maxsim
from colplug.quantization import maxsim as kernel
from colplug.quantization.codec import Codec, Packed, new_rotation
from colplug.quantization.pages import pack_page
from colplug.quantization.pooling import PAGE_BYTES, page_rows, pool_page
from tests.fixtures.format_3 import FOLDER, PATCHES
from tests.test_format import decoded
from tests.vectors import unit

DOT = Image.new("RGB", (1, 1))


def page(seed, count=400, dimension=384, rank=30):
    """Unit patches that vary in a few directions, as those of a real page do."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(count, rank)) / np.arange(1, rank + 1) ** 0.5
    return unit(weights @ rng.normal(size=(rank, dimension)) + rng.normal(size=dimension))


def codec_of(storage="int4", dimension=384):
    return Codec(storage, dimension, new_rotation(dimension))


def packed(patches, codec):
    return pack_page(patches, page_rows(len(patches), 1, codec), codec)


def worst_match(patches, stored):
    return (patches @ unit(stored).T).max(1).min()


@settings(max_examples=6)
@given(st.sampled_from(["int4", "int2", "int1"]), st.sampled_from([256, 300, 650]), st.data())
def test_the_kernel_scores_a_factored_page_by_all_its_patches(storage, dimension, data):
    codec = codec_of(storage, dimension)
    patches = page(0, data.draw(st.integers(520, 600)), dimension)
    query = page(0, data.draw(st.integers(1, 40)), dimension)
    stored = Packed.join([codec.pack([query, query[:0]]), packed(patches, codec)])
    vectors = codec.vectors_of(stored, 2)
    assert (patches @ codec.unrotate(vectors).T).max(1).mean() > 0.9
    assert stored.lengths[2] * codec.row_bytes <= PAGE_BYTES

    prepared = kernel.prepare(query, codec)
    best = kernel.best_per_token(prepared, stored, codec)
    assert best[2] == pytest.approx((prepared.vectors[: len(query)] @ vectors.T).max(1), abs=1e-5)
    assert best[0] == pytest.approx(1, abs=0.1)


def test_factors_keep_every_patch_where_pooling_would_merge_them():
    codec, patches = codec_of(), page(1)
    assert worst_match(patches, pool_page(patches, 1, codec)) < 0.95
    assert worst_match(patches, codec.unrotate(codec.vectors_of(packed(patches, codec), 0))) > 0.999


def test_the_first_patches_of_a_factored_page_span_it():
    rng = np.random.default_rng(0)
    blank = unit(page(2, 1) + rng.normal(0, 0.001, (300, 384)))
    codec, patches = codec_of(), np.concatenate([blank, page(3, 300)])
    stored = packed(patches, codec)
    assert len(codec.vectors_of(stored, 0)) > len(codec.unpack(stored)) == 202
    first = codec.unrotate(codec.unpack(stored))
    assert (first @ blank[0] > 0.99).sum() == 1


@pytest.mark.parametrize(
    "patches", [page(0, rank=384) * 0, page(0, 1).repeat(400, 0), page(0, dimension=128, count=600)]
)
def test_a_blank_or_narrow_page_is_pooled(patches):
    codec = codec_of(dimension=patches.shape[1])
    assert np.array_equal(
        packed(patches, codec).codes, codec.pack([pool_page(patches, 1, codec)]).codes
    )


def test_a_page_that_varies_in_every_direction_is_pooled():
    rng = np.random.default_rng(0)
    patches = unit(rng.normal(size=(202, 384)).repeat(2, 0) + rng.normal(0, 0.05, (404, 384)))
    codec = codec_of()
    assert len(codec.vectors_of(packed(patches, codec), 0)) == 202


@pytest.mark.parametrize("byte", [1, 3])
def test_a_damaged_header_is_not_followed_past_the_page(byte):
    codec = codec_of()
    stored = packed(page(0), codec)
    stored.codes[0, byte] = 0x7F
    assert not codec.vectors_of(stored, 0)[202:].any()  # Its rows are read as plain ones.
    assert abs(codec.unpack(stored)[0, 0]) > 1


def test_factored_pages_are_indexed_searched_and_copied(tmp_path):
    pages = [page(seed, 260) for seed in range(6)]
    kb = Collection(tmp_path)
    kb.add_images([DOT] * 7, ids=list("012345t"), vectors=[*pages, pages[0]])
    filler = np.random.default_rng(0).standard_normal((1_000, 32, 384), np.float32)
    filler_ids = kb.add([""] * len(filler), vectors=list(unit(filler)))
    kb.update_metadata({"3": {"page": 4}})
    assert kb.settings.format == 3 and kb.info().index_bytes

    [hit] = Collection(tmp_path).search(pages[3][-20:], 1)
    assert (hit.id, hit.score) == ("3", pytest.approx(1, abs=0.003))
    query = np.concatenate([pages[0][:12], pages[1][:8]])
    assert [hit.id for hit in kb.search(query, 3)][2] == "1"
    assert [hit.id for hit in kb.search_mmr(query, 2, fetch_k=4, lambda_mult=0.3)][1] == "1"

    kb.delete(filler_ids)
    for options, least in [({}, 0.997), ({"storage": "int2"}, 0.99), ({"pool_factor": 2}, 0.99)]:
        copy = kb.copy(None, **options)
        [hit] = copy.search(pages[3][-20:], 1)
        assert (hit.id, copy.settings.format) == ("3", 3) and hit.score > least


def test_a_table_of_format_3_can_be_read_and_written(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "old")
    kb, vectors = Collection(folder, "pages", create=False), decoded(folder, "pages")["page"]
    assert (kb.settings.format, kb.info().vectors) == (3, 100)
    assert worst_match(PATCHES, vectors) > 0.999
    query = unit(PATCHES[:9] + PATCHES[9:18])
    assert kb.search(query)[0].score == pytest.approx(maxsim(query, vectors) / 9, abs=0.002)
    kb.add_images([DOT], ids=["new"], vectors=[page(0, dimension=300)])
    kb.optimize()
    assert kb.search(page(0, dimension=300), 1)[0].id == "new"
    assert np.array_equal(decoded(folder, "pages")["page"], vectors)


def test_a_wide_table_of_format_2_keeps_its_format_until_its_next_image(tmp_path):
    Collection(tmp_path).add_images([DOT], ids=["old"], vectors=[page(0, 50)])
    table = lancedb.connect(tmp_path).open_table("passages")
    record = json.loads(table.schema.field("text").metadata[b"colplug"]) | {"format": 2}
    table.update_field_metadata({"path": "text", "metadata": {"colplug": json.dumps(record)}})
    kb = Collection(tmp_path)
    kb.add(["text"], vectors=[page(1, 5)])
    assert kb.settings.format == 2
    kb.add_images([DOT], vectors=[page(2)])
    assert (kb.settings.format, kb.search(page(0, 50), 1)[0].id) == (3, "old")
