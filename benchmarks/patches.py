"""Real patch vectors in default storage: python -m benchmarks.patches FOLDER

Every page of the PDFs in FOLDER is encoded by DINOv2, and searched for by crops and by rescans.
DINOv2 reads no text, so this measures pooling, quantization and the index, and not a visual model.
"""

import argparse
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.corpus import exhaustive, overlap
from benchmarks.measure import report, report_machine, run, searcher, warm
from benchmarks.vector_cache import CACHE
from colplug import Collection
from colplug.images.files import as_jpeg
from colplug.images.stored import ImageShelf, StoredImage
from colplug.ingest.readers.pdf import render
from colplug.utils.arrays import TokenVectors

MODEL = "facebook/dinov2-small"
PATCH_SIDE = 14
PAGE_PATCHES = 1_000
CROPS = 100
RESCANS = 30
CROP_SHARE = 0.35  # Of each side of the page.
LEAST_CONTRAST = 25  # A crop with a lower standard deviation is nearly blank.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class Dino:
    """Unit vectors for an image's patches, which are cached on disk."""

    def __init__(self) -> None:
        from transformers import AutoModel

        self._model: Any = AutoModel.from_pretrained(MODEL).eval()
        (CACHE / "patches").mkdir(parents=True, exist_ok=True)

    def encode(self, image: Image.Image, patches: float) -> TokenVectors:
        """The image is scaled to have about so many patches."""
        scale = (patches / (image.width * image.height)) ** 0.5
        size = [PATCH_SIDE * round(side * scale) for side in image.size]
        pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
        path = CACHE / "patches" / f"{hashlib.sha256(pixels.tobytes()).hexdigest()[:24]}.npy"
        if not path.exists():
            np.save(path, self._run(pixels).astype(np.float16))
        return np.load(path).astype(np.float32)

    def _run(self, pixels: Any) -> TokenVectors:
        import torch

        scaled = (pixels / np.float32(255) - MEAN) / DEVIATION
        with torch.inference_mode():
            states = self._model(torch.from_numpy(scaled).permute(2, 0, 1)[None])[0]
        return torch.nn.functional.normalize(states[0, 1:]).numpy()  # The first is not a patch.


def crop(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    left, top = rng.uniform(0, 1 - CROP_SHARE, 2) * page.size
    return page.crop((left, top, left + CROP_SHARE * page.width, top + CROP_SHARE * page.height))


def rescan(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """The page a little turned, shifted, blurred and noisy, as a poor JPEG."""
    shift = tuple(rng.integers(-20, 20, 2).tolist())
    moved = page.rotate(
        rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, translate=shift, fillcolor="white"
    )
    blurred = np.asarray(moved.filter(ImageFilter.GaussianBlur(1)))
    noisy = blurred + rng.normal(0, 6, (page.height, page.width, 1))
    return as_jpeg(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), quality=50).open()


def queries_for(
    pages: list[StoredImage], dino: Dino, seed: int
) -> dict[str, list[tuple[str, TokenVectors]]]:
    """For each kind of query: the id of the page that it was made from, and its vectors."""
    rng = np.random.default_rng(seed)
    crops: list[tuple[str, TokenVectors]] = []
    while len(crops) < CROPS:
        number = rng.integers(len(pages))
        part = crop(pages[number].open(), rng)
        if np.std(np.asarray(part.convert("L"))) >= LEAST_CONTRAST:
            crops.append((str(number), dino.encode(part, PAGE_PATCHES * CROP_SHARE**2)))
    rescans = [
        (str(number), dino.encode(rescan(pages[number].open(), rng), PAGE_PATCHES))
        for number in rng.choice(len(pages), RESCANS, replace=False)
    ]
    return {"crops": crops, "rescans": rescans}


def hit_rate(wanted: list[str], rankings: list[list[str]], k: int) -> float:
    return float(np.mean([key in found[:k] for key, found in zip(wanted, rankings, strict=True)]))


def cached_truth(queries: list[TokenVectors], vectors: list[TokenVectors]) -> list[list[str]]:
    digest = hashlib.sha256(np.concatenate([*queries, *vectors[::50]]).tobytes())
    path = CACHE / f"truth-{digest.hexdigest()[:24]}.npy"
    if not path.exists():
        np.save(path, exhaustive(queries, vectors))
    return np.load(path).astype(str).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="for other crops and rescans")
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.pdf"))
    report_machine()
    shelf = ImageShelf()
    pages = [page for file in files for page in render(file, shelf)]
    dino = Dino()
    vectors = [dino.encode(page.open(), PAGE_PATCHES) for page in pages]
    report("pages", count=len(pages), patches=sum(map(len, vectors)))
    tables = {"default": Collection(), "float16": Collection(storage="float16")}
    for name, kb in tables.items():
        kb.add_images(pages, ids=map(str, range(len(pages))), vectors=vectors)
        codec = kb.internals.snapshot().table.codec
        report(name, kB_a_page=kb.info().vectors * codec.row_bytes / len(pages) / 1e3)

    for kind, pairs in queries_for(pages, dino, options.seed).items():
        wanted, queries = map(list, zip(*pairs, strict=True))
        truth = cached_truth(queries, vectors)
        rates = {f"hit_rate_at_{k}": hit_rate(wanted, truth, k) for k in (1, 10)}
        report(f"{kind}, exhaustive and unquantized", **rates)
        for name, kb in tables.items():
            result = run(searcher(warm(kb, [query[:32] for query in queries])), queries)
            report(
                f"{kind}, {name} storage",
                **{f"hit_rate_at_{k}": hit_rate(wanted, result.found, k) for k in (1, 10)},
                overlap=overlap(result.found, truth),
                median_ms=result.median,
            )


if __name__ == "__main__":
    main()
