"""The compiled kernels against `colplug.scoring`, their oracle in plain NumPy."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colplug import limits, maxsim
from colplug.index.kmeans import QuantizedRows, train
from colplug.quantization import maxsim as kernels
from colplug.quantization.codec import Codec, Packed, new_rotation
from colplug.quantization.pooling import pool
from colplug.utils.arrays import offsets_of
from tests.vectors import unit

STORAGES = st.sampled_from(["int4", "int2", "int1", "float16"])


def codec_for(storage, dimension):
    return Codec(storage, dimension, new_rotation(dimension))


def test_maxsim_lets_a_negative_match_count():
    assert maxsim([[1, 0], [0, 1]], [[-0.5, -0.25]]) == -0.75
    with pytest.raises(ValueError, match=r"\(2,\) and \(1, 2\)"):
        maxsim([1, 0], [[1, 0]])


@settings(max_examples=160)
@given(
    STORAGES,
    st.integers(1, 200),
    st.integers(1, 70),
    st.lists(st.integers(0, 80), min_size=1, max_size=6),
    st.sampled_from([1e-2, 1, 300]),
)
def test_scores_are_maxsim_on_the_stored_vectors(storage, dimension, tokens, lengths, scale):
    rng = np.random.default_rng(dimension)
    codec = codec_for(storage, dimension)
    packed = codec.pack([scale * unit(rng.normal(size=(n, dimension))) for n in lengths])
    query = kernels.prepare(unit(rng.normal(size=(tokens, dimension))), codec)
    stored = np.split(codec.unpack(packed), offsets_of(lengths)[1:-1])
    expected = [maxsim(query.vectors[:tokens], v) / tokens if len(v) else -np.inf for v in stored]
    assert kernels.score(query, packed, codec) == pytest.approx(expected, abs=scale * 1e-4)
    best = [(v @ query.vectors[:tokens].T).max(0, initial=-np.inf) for v in stored]
    found = kernels.best_per_token(query, packed, codec)
    assert found == pytest.approx(np.array(best), abs=scale * 1e-4)
    some = np.zeros(len(lengths), np.float32)
    kernels.score_range(kernels.operands(query, packed, codec), 1, len(lengths), some)
    assert some == pytest.approx([0, *expected[1:]], abs=scale * 1e-4)


@pytest.mark.parametrize(
    ("storage", "error"), [("float16", 0.001), ("int4", 0.11), ("int2", 0.4), ("int1", 0.8)]
)
@pytest.mark.parametrize("dimension", [48, 64, 96, 128])
@pytest.mark.parametrize("cone", [0, 3])
def test_storage_keeps_vectors_close(storage, error, dimension, cone):
    rng = np.random.default_rng(0)
    codec = codec_for(storage, dimension)
    vectors = unit(unit(rng.normal(size=(200, dimension))) + cone * np.eye(dimension)[0])
    restored = codec.unrotate(codec.unpack(codec.pack([vectors])))
    assert np.linalg.norm(restored - vectors) < error * np.linalg.norm(vectors - vectors.mean(0))


@pytest.mark.parametrize("spike", [0, 1, 64])
def test_the_integer_products_never_overflow(spike):
    """Equal signs and equal sizes are the worst case for a 16-bit sum."""
    vector = np.ones((1, 128), np.float32)
    vector[0, :spike] = 50
    codec = codec_for("int4", 128)
    rotated = unit(vector)
    passage = codec.unrotate(np.concatenate([rotated, -rotated]))
    score = kernels.score(kernels.prepare_rotated(rotated, codec), codec.pack([passage]), codec)
    assert score == pytest.approx([1], abs=0.03)


@pytest.mark.parametrize("storage", ["int4", "int1", "float16"])
@pytest.mark.parametrize("dimension", [128, 384, 1_000])
def test_query_vectors_count_by_their_length(storage, dimension):
    rng = np.random.default_rng(dimension)
    codec = codec_for(storage, dimension)
    packed = codec.pack([unit(rng.normal(size=(n, dimension))) for n in (1, 63, 64, 65, 200)])
    vectors = unit(rng.normal(size=(7, dimension)))
    weights = np.array([1, 0, 2**-10, 4, 0, 2**10, 0.5], np.float32)
    plain = kernels.best_per_token(kernels.prepare(vectors, codec), packed, codec)
    query = kernels.prepare(vectors * weights[:, None], codec)
    assert kernels.best_per_token(query, packed, codec) == pytest.approx(plain * weights)
    assert kernels.score(query, packed, codec) == pytest.approx(plain @ weights / 7, rel=1e-4)


@pytest.mark.parametrize("dimension", [128, 384, limits.DIMENSION])
def test_sums_of_signs_never_overflow(dimension):
    """The worst case is a query of equal sizes that disagrees with every sign."""
    codec = codec_for("int1", dimension)
    codes = np.full((2, codec.row_bytes), 255, np.uint8)
    codes[:, -2:] = np.array([1], "<f2").view(np.uint8)
    codes[1, :-2] = 0
    packed = Packed(codes, np.arange(2), np.ones(2, int), np.zeros((2, dimension), np.float16))
    query = kernels.prepare_rotated(np.ones((1, dimension), np.float32), codec)
    assert kernels.score(query, packed, codec) == pytest.approx([-dimension, dimension], rel=0.04)


@pytest.mark.parametrize(("cone", "noise"), [(0, 0.04), (3, 0.005)])
def test_one_bit_similarities_are_unbiased(cone, noise):
    """In a cone, the error also stays out of the direction that all the vectors share."""
    rng = np.random.default_rng(0)
    codec = codec_for("int1", 384)
    assert codec.row_bytes == 50
    words = unit(rng.normal(size=(2_000, 384)))
    shared = cone * np.eye(384)[0]
    vectors = unit(words + shared)
    restored = codec.unrotate(codec.unpack(codec.pack(np.split(vectors, 20))))
    for blur in (0, 1, 10):
        asked = unit(unit(words + blur * unit(rng.normal(size=words.shape))) + shared)
        errors = np.einsum("ij,ij->i", asked, restored - vectors)
        assert abs(errors.mean()) < noise / 10
        assert errors.std() < noise


def test_clustering_finds_planted_clusters():
    rng = np.random.default_rng(0)
    centres = unit(rng.normal(size=(40, 64)))
    vectors = (centres.repeat(100, 0) + rng.normal(0, 0.02, (4_000, 64))).astype(np.float32)
    tree, cluster_rms = train(points := QuantizedRows.of(vectors), 400)
    nearest = tree.centroids.vectors(tree.assign(points))
    assert np.linalg.norm(nearest - vectors, axis=1).mean() < 0.2
    assert cluster_rms == pytest.approx(1, abs=0.1)


def test_pooling_merges_the_most_similar_tokens():
    rng = np.random.default_rng(0)
    distinct = unit(rng.normal(size=(30, 32)))
    pooled = pool(rng.permutation(unit(distinct.repeat(2, 0) + rng.normal(0, 0.01, (60, 32)))), 2)
    assert len(pooled) == 30
    assert (distinct @ pooled.T).max(1) == pytest.approx(1, abs=0.01)
    assert len(pool(unit(rng.normal(size=(1_500, 8))), 1.5)) == pytest.approx(1_000, abs=3)


SCORES = """
import numpy as np
from colplug.quantization import maxsim as kernels
from colplug.quantization.codec import Codec, new_rotation
rng = np.random.default_rng(0)
for storage, dimension in ("int4", 128), ("int1", 200):
    codec = Codec(storage, dimension, new_rotation(dimension))
    packed = codec.pack(list(rng.normal(size=(5, 70, dimension))))
    query = kernels.prepare(rng.normal(size=(20, dimension)), codec)
    print(*kernels.score(query, packed, codec))
"""


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_cpus_with_fewer_instructions_give_the_same_scores(features, capsys, tmp_path):
    from colplug.simd.features import FEATURES

    features = features if "+avx2" in FEATURES else ""
    chosen = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | chosen | {"NUMBA_CACHE_DIR": str(tmp_path)}
    theirs = subprocess.check_output([sys.executable, "-c", SCORES], env=environment, text=True)
    exec(SCORES)
    ours = [float(score) for score in capsys.readouterr().out.split()]
    assert [float(score) for score in theirs.split()] == pytest.approx(ours, rel=1e-3)
