"""Draws a page once for each word of a query, under that word's heat map."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from colplug.explain.heat_maps import HeatMap, Page
from colplug.explain.rendering import one_line

MOST_WORDS = 24
_PANEL_SIDE = 640
_NARROWEST_PANEL = 160
_COLUMNS = 4
_GAP = 12
_LABEL_HEIGHT = 32
_FONT_SIZE = 20
_BACKDROP = "#e9ecef"
_HEAT_COLOUR = "#f03e3e"
_HOTTEST_OPACITY = 190  # Out of 255, so that the page shows through.


def draw(page: Page) -> Image.Image:
    """A labelled panel for each of the first `MOST_WORDS` words, or else the bare page."""
    picture = page.image.open()
    picture.thumbnail((_PANEL_SIDE, _PANEL_SIDE))
    heat_maps = page.heat_maps[:MOST_WORDS]
    if not heat_maps:
        return picture
    cell_width = max(picture.width, _NARROWEST_PANEL) + _GAP
    cell_height = picture.height + _LABEL_HEIGHT + _GAP
    columns = min(len(heat_maps), _COLUMNS)
    rows = math.ceil(len(heat_maps) / columns)
    sheet = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height), _BACKDROP)
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(_FONT_SIZE)
    for number, heat_map in enumerate(heat_maps):
        row, column = divmod(number, columns)
        left = _GAP + column * cell_width
        top = row * cell_height
        pen.text((left, top + _GAP // 2), one_line(heat_map.word), "black", font)
        sheet.paste(overlaid(picture, heat_map), (left, top + _LABEL_HEIGHT))
    return sheet


def overlaid(picture: Image.Image, heat_map: HeatMap) -> Image.Image:
    """The picture, tinted from nothing at the median patch to the most at the best one."""
    similarities = heat_map.similarities
    usual = float(np.median(similarities))
    heat = np.clip((similarities - usual) / max(float(similarities.max()) - usual, 1e-6), 0, 1)
    opacity = Image.fromarray((_HOTTEST_OPACITY * heat**2).astype(np.uint8))
    width_share, height_share = heat_map.covered
    unpadded = (0, 0, opacity.width * width_share, opacity.height * height_share)
    mask = opacity.resize(picture.size, Image.Resampling.BILINEAR, unpadded)
    return Image.composite(Image.new("RGB", picture.size, _HEAT_COLOUR), picture, mask)
