"""Where on an image each of its vectors lies. Each family of models has its own layout."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from colplug.errors import ModelError
from colplug.images.stored import PilImage
from colplug.utils.arrays import Floats, Ints


class Patches(NamedTuple):
    """An image's vectors, laid out as their patches are."""

    vectors: Floats  # (rows, columns, dimension)
    covered: tuple[float, float] = (1.0, 1.0)
    """The shares of the grid's width and height that the image fills. The rest is padding."""


def lay_out(
    vectors: Floats, image: PilImage, features: Mapping[str, Any], processor: Any
) -> Patches:
    """Arrange the vectors of an image's tokens. `features` are the model's inputs for it."""
    settings = processor.image_processor
    numbers = np.arange(len(vectors))
    if type(processor).__name__ == "NeoMMEProcessor":
        return _padded(vectors, image, settings)
    if "image_grid_thw" in features:  # Qwen, which merges neighbouring patches into one token.
        _, rows, _ = (features["image_grid_thw"].flatten() // settings.merge_size).tolist()
        return Patches(vectors[numbers.reshape(rows, -1)])
    if hasattr(settings, "do_image_splitting"):  # Idefics3, under ModernVBERT and colSmol.
        return Patches(vectors[_tiled(image, processor)])
    side = math.isqrt(len(vectors))
    if side and side**2 == len(vectors):  # PaliGemma, which stretches the image to a square.
        return Patches(vectors[numbers.reshape(side, side)])
    raise ModelError(f"colplug does not know where {type(processor).__name__} puts its patches.")


def _padded(vectors: Floats, image: PilImage, settings: Any) -> Patches:
    """NeoMME pads an image to whole patches. Its first image token is a marker."""
    from transformers.models.neomme.image_processing_neomme import get_resize_output_size

    height, width = image.height, image.width
    if settings.do_resize:
        height, width = get_resize_output_size(height, width, settings.max_side, settings.size)
    side = settings.patch_size
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    grid = vectors[-rows * columns :].reshape(rows, columns, -1)
    return Patches(grid, (width / (columns * side), height / (rows * side)))


def _tiled(image: PilImage, processor: Any) -> Ints:
    """The grid of an image that is cut into tiles. The thumbnail after them is left out."""
    tiles = processor.image_processor([image], return_row_col_info=True)
    tile_rows = max(1, int(tiles["rows"][0][0]))  # A small image is not split, and has 0.
    tile_columns = max(1, int(tiles["cols"][0][0]))
    side = math.isqrt(processor.image_seq_len)
    numbers = np.arange(tile_rows * tile_columns * side**2)
    by_tile = numbers.reshape(tile_rows, tile_columns, side, side)
    return by_tile.swapaxes(1, 2).reshape(tile_rows * side, tile_columns * side)
