"""Where on a page each word of a query finds its matches."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from colplug.encoding.protocol import TokenEncoder
from colplug.explain.excerpts import tidy_span, words_of
from colplug.images.stored import StoredImage
from colplug.utils.arrays import Floats


class HeatMap(NamedTuple):
    """One word of a query, against each patch of a page."""

    word: str
    similarities: Floats
    """(rows, columns): each patch's cosine with the word's tokens, averaged over those."""
    covered: tuple[float, float]
    """The shares of the grid's width and height that the page fills. The rest is padding."""


@dataclass(frozen=True)
class Page:
    """An explained passage's image."""

    query: str
    image: StoredImage
    encoder: TokenEncoder = field(compare=False)

    @functools.cached_property
    def heat_maps(self) -> list[HeatMap]:
        """The page is encoded again for these, as pooling has merged its stored patches."""
        patches = self.encoder.image_patches(self.image)
        [vectors] = self.encoder.encode_queries([self.query])
        all_spans = self.encoder.query_spans(self.query)
        in_text = all_spans[:, 1] > all_spans[:, 0]
        spans = [tidy_span(self.query, *span) for span in all_spans[in_text].tolist()]
        maps = []
        for tokens in words_of(self.query, spans):
            word = self.query[spans[tokens][0][0] : spans[tokens][-1][1]]
            if any(map(str.isalnum, word)):
                similarities = (patches.vectors @ vectors[in_text][tokens].T).mean(axis=2)
                maps.append(HeatMap(word, similarities, patches.covered))
        return maps
