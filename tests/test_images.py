"""Images in the core: what is accepted, what is stored, and that nothing loses them."""

import io
import struct
import subprocess
import sys
import time
import tracemalloc
import zlib

import lancedb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from scipy.cluster import hierarchy

from colplug import Collection, Passage, Reranker
from colplug.errors import ModelError, ScopeError, StorageError
from colplug.filters import HAS_IMAGE
from colplug.quantization.pooling import PAGE_BYTES, PAGE_VECTORS
from colplug.quantization.ward import ward_labels
from colplug.storage.commits import Commits
from tests import visual_checkpoints
from tests.vectors import unit
from tests.visual_checkpoints import noise


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def same(one, other, tolerance=0):
    difference = np.asarray(one, int) - np.asarray(other, int) if one.size == other.size else 255
    return np.abs(difference).mean() <= tolerance


def patches(seed, count=8, dimension=128):
    return unit(np.random.default_rng(seed).normal(size=(count, dimension)))


def test_paths_bytes_and_pil_images_are_stored_and_found_by_an_image(pages, tmp_path):
    noise(0).save(tmp_path / "a.png")
    noise(1).save(tmp_path / "b.bmp")
    images = [tmp_path / "a.png", str(tmp_path / "b.bmp"), file_of(noise(2), "TIFF"), noise(3)]
    ids = pages.add_images(images, metadatas=[{"n": n} for n in range(4)])
    reopened = Collection(pages.uri)
    for n, key in enumerate(ids):
        assert same(reopened.image(key), noise(n))
        [hit] = reopened.search(noise(n), 1)
        assert (hit.id, hit.has_image, hit.image) == (key, True, None)
    assert reopened.search(tmp_path / "a.png")[0].metadata == {"source": str(images[0]), "n": 0}
    assert [hit.id for hit in reopened.search(file_of(noise(2)), filter={"n": 1})] == ids[1:2]
    found = reopened.search_many([noise(3), "apple", noise(1)], 1)
    assert (found[0][0].id, found[2][0].id) == (ids[3], ids[1])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "PIL"])
def test_exif_rotation_is_honoured(pages, kind):
    upright = Image.linear_gradient("L").resize((60, 100)).convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = file_of(upright.rotate(90, expand=True), kind.replace("PIL", "PNG"), exif=exif)
    [key] = pages.add_images([Image.open(io.BytesIO(file)) if kind == "PIL" else file])
    assert same(pages.image(key), upright, tolerance=2)
    [stored] = pages.image_files(pages.get([key]))
    assert Image.open(io.BytesIO(stored.read())).size == upright.size


def test_an_image_looks_as_it_does_in_a_viewer_whatever_its_mode(pages):
    grey = Image.new("RGB", (40, 40), (128, 128, 128))
    deep = Image.fromarray(np.full((40, 40), 128 << 8, np.uint16))
    files = [file_of(deep), file_of(deep, "TIFF"), file_of(grey.convert("CMYK"), "JPEG")]
    for key in pages.add_images([*files, file_of(grey.quantize(), "GIF")]):
        assert same(pages.image(key), grey, tolerance=1)
    [key] = pages.add_images([file_of(Image.new("RGBA", (40, 40)))])
    assert same(pages.image(key), Image.new("RGB", (40, 40), "white"))


def png_claiming(width, height):
    file = file_of(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


BAD = {
    "empty": (b"", "not a JPEG"),
    "text": (b"hello", "not a JPEG"),
    "postscript": (file_of(noise(0), "EPS"), "not a JPEG"),
    "cut png": (file_of(noise(0))[:-900], "damaged"),
    "cut jpeg": (file_of(noise(0), "JPEG")[:-900], "damaged"),
    "large": (png_claiming(9_000, 9_000), "over 80,000,000 pixels"),
    "huge": (png_claiming(60_000, 60_000), "over 80,000,000 pixels"),
    "thin": (file_of(Image.new("L", (1, 500))), "100 times"),
    "pages": (file_of(noise(0), "TIFF", save_all=True, append_images=[noise(1)]), "add_files"),
}


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_a_bad_image_is_refused_by_name_before_anything_is_written(pages, tmp_path, content, cause):
    (tmp_path / "bad.png").write_bytes(content)
    good = [noise(n, (32, 32)) for n in range(20)]  # More than one batch.
    with pytest.raises(ValueError, match=f"bad.png: .*{cause}"):
        pages.add_images([*good, tmp_path / "bad.png"])
    with pytest.raises(ValueError, match=f"passage 1: .*{cause}"):
        pages.add_images([good[0], content])
    assert pages.count() == 0


def test_other_slips_are_named(pages, tmp_path):
    with pytest.raises(FileNotFoundError, match="never downloaded"):
        pages.add_images(["http://localhost/a.png"])
    with pytest.raises(TypeError, match="must be a list"):
        pages.add_images(noise(0))
    for wrong in (None, 3, np.zeros((8, 8, 3))):
        with pytest.raises(TypeError, match="a path, bytes or a PIL image"):
            pages.add_images([wrong])
    with pytest.raises(ValueError, match="given to different passages"):
        pages.add_images([noise(0), noise(1)], ids=["a", "a"])
    with (tmp_path / "big.png").open("wb") as file:
        file.truncate(70_000_000)
    with pytest.raises(ValueError, match=r"big\.png: .*limit is 64,000,000"):
        pages.add_images([tmp_path / "big.png"])
    with pytest.raises(ValueError, match="need the query as text"):
        pages.search(noise(0), mode="hybrid")
    pages.add(["apple"], ids=["text"])
    for key, cause in [("text", "has no image"), ("absent", "no passage")]:
        with pytest.raises(KeyError, match=cause):
            pages.image(key)


def test_a_text_model_names_the_remedy_and_writes_nothing(kb, pages, tiny_model, tmp_path):
    pages.add_passages([Passage(text="apple"), Passage(text="", image=noise(0))])
    attempts = [
        lambda: kb.add_images([noise(0)]),
        lambda: kb.add_images(iter([noise(0)])),
        lambda: kb.add_passages([Passage(text="a " * 200_000), Passage(text="", image=noise(0))]),
        lambda: kb.search(noise(0)),
        lambda: kb.add_files(tmp_path, pages=True),
        lambda: kb.add_from(pages),
        lambda: Reranker(tiny_model).rerank("apple", [noise(0)]),
    ]
    for attempt in attempts:
        with pytest.raises(ModelError, match='model="visual"'):
            attempt()
    assert (kb.count(), kb.settings.revision, kb.settings.format) == (0, None, 1)


def test_only_a_table_with_images_needs_the_newer_format(kb):
    kb.add(["apple"], ids=["text"])
    other_handle = Collection(kb.uri)
    assert other_handle.search("apple") and kb.settings.format == 1
    kb.add_images([noise(0)], ids=["page"], vectors=[patches(0)])
    assert kb.settings.format == 2
    other_handle.add(["river"])
    assert same(other_handle.image("page"), noise(0))
    assert [passage.id for passage in other_handle.find(HAS_IMAGE)] == ["page"]
    assert other_handle.search(patches(0), 1)[0].id == "page"


def test_a_failure_while_the_column_is_added_loses_nothing(kb, monkeypatch):
    kb.add(["apple"])

    def fail(_):
        raise StorageError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Commits, "add_image_column", fail)
        kb.add_images([noise(0)], vectors=[patches(0)])
    again = Collection(kb.uri)
    again.add(["river"])
    [key] = again.add_images([noise(0)], vectors=[patches(0)])
    assert again.count() == 3 and same(again.image(key), noise(0))


def test_a_pages_text_serves_bm25_and_highlights(pages):
    texts = ["The invoice code is E-4012.", "Nothing of note.", ""]
    pages.add_images([noise(n) for n in range(3)], texts=texts, ids=["code", "other", "scan"])
    hits = pages.search("invoice E-4012", highlights=True)
    assert hits[0].id == "code" and len(hits) == 3 and 0 < hits[0].score <= 1
    assert "invoice" in [hits[0].text[each.start : each.end] for each in hits[0].highlights]
    for hit in hits:
        assert pages.explain("invoice E-4012", hit.id).score == pytest.approx(hit.score, abs=0.01)


def test_an_explanation_draws_a_panel_for_each_word(pages, tmp_path):
    pages.add_passages([Passage(id="page", text="", image=noise(0, (320, 400)))])
    pages.add(["apple"], ids=["text"])
    why = pages.explain("total <b> refunds?", "page")
    assert [heat_map.word for heat_map in why.heat_maps()] == ["total", "b", "refunds"]
    why.draw().save(tmp_path / "why.png")
    assert 3 * 320 < Image.open(tmp_path / "why.png").width < 4 * 320
    assert 'src="data:image/jpeg;base64,' in why._repr_html_()
    with pytest.raises(ValueError, match="has no image"):
        pages.explain("apple", "text").draw()


def test_an_unchanged_image_is_not_encoded_again(pages, encoded_images):
    pages.add_images([noise(0), noise(0), noise(1)], ids=["a", "copy", "b"])
    assert len(encoded_images) == 2
    pages.add_images([noise(0), noise(2)], ids=["a", "b"], texts=["new text", ""])
    assert len(encoded_images) == 3
    assert same(pages.image("b"), noise(2)) and pages.search(noise(2), 1)[0].id == "b"


EDITS = {
    "metadata": lambda kb: kb.update_metadata({"a": {"n": 1}}),
    "write back": lambda kb: kb.add_passages(kb.get(["a"])),
    "new text": lambda kb: kb.add_passages([kb.get(["a"])[0].model_copy(update={"text": "new"})]),
    "replace": lambda kb: kb.replace({"file": kb.find()}),
    "add from itself": lambda kb: kb.add_from(kb),
    "optimize": lambda kb: (kb.delete(["b"]), kb.optimize()),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_keep_the_image_and_its_vectors(pages, encoded_images, edit):
    pages.add_images([noise(0), noise(1)], ids=["a", "b"])
    edit(pages)
    assert len(encoded_images) == 2
    assert same(Collection(pages.uri).image("a"), noise(0))
    assert pages.search(noise(0), 1)[0].id == "a"


@pytest.mark.parametrize(
    ("options", "encodes"),
    [({}, 0), ({"storage": "int2"}, 0), ({"storage": "float16"}, 1), ({"pool_factor": 2}, 1)],
)
def test_a_copy_has_the_images(pages, encoded_images, options, encodes):
    pages.add_passages([Passage(id="t", text="apple"), Passage(id="a", text="", image=noise(0))])
    copy = pages.copy(None, **options)
    assert len(encoded_images) == 1 + encodes
    assert copy.find() == pages.find() and same(copy.image("a"), noise(0))


@pytest.mark.parametrize("form", [list, iter])
def test_renumbering_many_pages_loses_no_image(pages, form):
    images = [noise(n, (32, 32)) for n in range(20)]  # More than one batch.
    pages.add_images(images, ids=list(map(str, range(20))))
    pages.add_passages(
        form([p.model_copy(update={"id": str(int(p.id) + 1)}) for p in pages.find()])
    )
    assert [pages.image(str(n + 1)) for n in range(20)] == images


def test_splitting_a_document_loses_no_image(pages):
    images = [noise(n, (32, 32)) for n in range(20)]
    pages.replace({"a": [Passage(id=str(n), text="", image=images[n]) for n in range(20)]})
    stored = pages.find()
    pages.replace({"a": stored[:17], "b": stored[17:]})
    assert [pages.image(str(n)) for n in range(20)] == images


def test_a_copy_to_another_visual_model_encodes_the_images(pages, tmp_path):
    pages.add_images([noise(0), noise(1)], ids=["a", "b"])
    other = visual_checkpoints.build(visual_checkpoints.colpali, tmp_path / "model")
    assert pages.copy(None, model=other).search(noise(1), 1)[0].id == "b"


def test_a_view_reaches_no_image_outside_its_scope(pages):
    pages.add_images([noise(0)], ids=["theirs"], metadatas=[{"tenant": "two"}])
    [theirs] = pages.get(["theirs"])
    view = pages.scoped({"tenant": "one"})
    with pytest.raises(KeyError):
        view.image("theirs")
    assert view.image_files([theirs]) == [None] and view.search(noise(0)) == []
    with pytest.raises(ValueError, match="does not hold"):
        view.add_passages([theirs.model_copy(update={"id": "a", "metadata": {"tenant": "one"}})])
    with pytest.raises(ScopeError):
        view.add_images([noise(1)], ids=["theirs"], metadatas=[{"tenant": "one"}])


def test_a_deleted_image_is_erased(pages, tmp_path):
    file = file_of(noise(0))
    pages.add_images([file, noise(1)], ids=["a", "b"])

    def is_on_disk():
        files = filter(lambda path: path.is_file(), (tmp_path / "pages").rglob("*"))
        return any(file[200:240] in path.read_bytes() for path in files)

    assert is_on_disk()
    pages.delete(["a"])
    pages.optimize()
    assert not is_on_disk()


def test_images_are_held_in_memory_neither_by_a_long_list_nor_by_the_caches(kb, tmp_path):
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"{n}.png" for n in range(60)]  # 180 MB together.
    for path in paths:
        pixels = rng.integers(0, 256, (1_000, 1_000, 3), np.uint8)
        Image.fromarray(pixels).save(path, compress_level=0)
    with Collection() as other:  # Compiling the index's kernels would count as held memory.
        other.add_images([noise(0)] * 60, vectors=[patches(n) for n in range(60)])
        other.warm()
        other.search(patches(5))
    kb.add_images(paths[:1], vectors=[patches(0)])
    kb.warm()
    tracemalloc.start()
    try:
        ids = kb.add_images(paths, vectors=[patches(n) for n in range(60)])
        kb.update_metadata({key: {} for key in ids})
        kb.warm()
        assert all(kb.image_files(kb.search(patches(5))))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 10e6 and peak < 140e6
    assert kb.image(ids[-1]) == Image.fromarray(pixels)


@pytest.mark.parametrize("storage", ["int4", "int2", "int1"])
@pytest.mark.parametrize(("count", "dimension"), [(2_900, 128), (1_000, 384), (5_000, 64)])
def test_a_page_takes_at_most_40_kb_of_vectors(tmp_path, storage, count, dimension):
    kb = Collection(tmp_path, storage=storage)
    kb.add_images([noise(0)], vectors=[patches(0, count, dimension)])
    row = lancedb.connect(tmp_path).open_table("passages").to_arrow()
    assert row.select(["vectors", "mean"]).nbytes <= PAGE_BYTES + 100  # Arrow's offsets are extra.
    assert 200 <= kb.info().vectors <= PAGE_VECTORS


def test_float16_keeps_every_patch_until_it_is_copied_to_quantized_storage():
    kb = Collection(storage="float16")
    kb.add_images([noise(0)], vectors=[patches(0, 1_000)])
    assert kb.info().vectors == 1_000
    assert kb.copy(None, storage="int4").info().vectors == PAGE_VECTORS
    assert kb.copy(None, storage="int4", pool_factor=2).info().vectors == PAGE_VECTORS / 2


@settings(max_examples=40)
@given(st.integers(0, 1_000), st.integers(2, 90), st.floats(0.02, 1), st.sampled_from([0, 5]))
def test_wards_clusters_are_scipys(seed, size, share, cone):
    vectors = (patches(seed, size, 20) + cone).astype(np.float32)
    count = max(1, int(size * share))
    ours = ward_labels(vectors, count)
    theirs = hierarchy.cut_tree(hierarchy.ward(vectors), count).ravel()
    assert np.array_equal(ours[:, None] == ours, theirs[:, None] == theirs)


def test_equal_vectors_are_one_cluster():
    vectors = np.repeat(patches(0, 3), 50, axis=0).astype(np.float32)
    assert len(set(zip(ward_labels(vectors, 3), np.arange(150) // 50, strict=True))) == 3


WRITER = """
import itertools, sys
import numpy as np
from PIL import Image
from colplug import Collection

kb = Collection(sys.argv[1])
for n in itertools.count(int(sys.argv[2])):
    image = Image.new("RGB", (8, 8), (n % 256, n // 256, 0))
    kb.add_images([image], ids=[str(n % 5)], metadatas=[{"n": n}], vectors=[np.eye(1, 16)])
    print(n, flush=True)
"""


def test_a_killed_writer_leaves_each_row_with_its_own_image(tmp_path):
    rng = np.random.default_rng(0)
    for first in (0, 10_000, 20_000):
        command = [sys.executable, "-c", WRITER, tmp_path, str(first)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            acknowledged = [int(writer.stdout.readline()) for _ in range(7)]
            time.sleep(rng.uniform(0, 0.05))
            writer.kill()
        kb = Collection(tmp_path)
        stored = {passage.id: passage.metadata["n"] for passage in kb.find()}
        assert all(stored[str(n % 5)] >= n for n in acknowledged)
        for key, n in stored.items():
            assert kb.image(key).getpixel((0, 0)) == (n % 256, n // 256, 0)
