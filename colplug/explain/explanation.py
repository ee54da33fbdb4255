"""Why a passage matched: each query token's best match in it, as a span of its text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, PrivateAttr

from colplug.errors import require_extra
from colplug.explain.excerpts import Tokens, words_of
from colplug.explain.heat_maps import HeatMap, Page
from colplug.explain.highlights import Vote, answer_to, highlights_of, is_word
from colplug.explain.matches import Match, Run, WordSummary
from colplug.images.stored import PilImage
from colplug.passages import Highlight

if TYPE_CHECKING:
    from rich.console import RenderableType


class Explanation(BaseModel):
    """A passage's score, word by word. The contributions and the remainder add up to it."""

    model_config = ConfigDict(frozen=True)

    query: str
    id: str
    text: str
    score: float
    matches: tuple[Match, ...]
    remainder: float
    """What the query's markers and expansion tokens contribute."""
    _tokens: Tokens = PrivateAttr(default_factory=Tokens.none)
    _page: Page | None = PrivateAttr(default=None)

    @classmethod
    def with_tokens(cls, tokens: Tokens, **fields: Any) -> Explanation:
        """An explanation that can also find its best part, from `tokens`."""
        explanation = cls(**fields)
        explanation._tokens = tokens
        return explanation

    def with_page(self, page: Page) -> Explanation:
        """A copy that can also show the query's words on this image."""
        explanation = self.model_copy()
        explanation._page = page
        return explanation

    def heat_maps(self) -> list[HeatMap]:
        """For a passage with an image: how well each word of the query matches each patch."""
        return self._required_page().heat_maps

    def draw(self) -> PilImage:
        """For a passage with an image: that image under each word's heat map, as one picture."""
        page = self._required_page()
        require_extra("PIL", "images")
        from colplug.explain.drawing import draw

        return draw(page)

    def _required_page(self) -> Page:
        if self._page is None:
            raise ValueError(f"The passage {self.id!r} has no image, so it has no heat maps.")
        return self._page

    @property
    def tokens(self) -> Tokens:
        """What `best_part` is found by."""
        return self._tokens

    @property
    def bm25(self) -> float:
        """BM25's part of the score."""
        return sum(match.bm25 for match in self.matches)

    @property
    def words(self) -> list[list[Match]]:
        """The matches, grouped by the word of the query that their tokens spell."""
        spans = [(match.query_start, match.query_end) for match in self.matches]
        return [list(self.matches[word]) for word in words_of(self.query, spans)]

    @property
    def missing(self) -> list[str]:
        """The words of the query that found nothing."""
        return [self.spelling(word) for word in self.words if self.is_missing(word)]

    @property
    def highlights(self) -> tuple[Highlight, ...]:
        """The whole words of the text that answer a word of the query, in the text's order."""
        found = (word for word in self.words if word[0].found)
        return highlights_of(self.text, ((self.spelling(word), _votes(word)) for word in found))

    def spelling(self, word: list[Match]) -> str:
        """One of `words`, as the query has it."""
        return self.query[word[0].query_start : word[-1].query_end]

    def similarity(self, word: list[Match]) -> float:
        """The mean over the tokens of one of `words`."""
        return sum(match.similarity for match in word) / len(word)

    def is_missing(self, word: list[Match]) -> bool:
        """Whether one of `words` found nothing. Punctuation is never missed."""
        return not word[0].found and is_word(self.spelling(word))

    def answer(self, word: list[Match]) -> tuple[int, int]:
        """The whole word of the text that most of one of `words` matches; (0, 0) for none."""
        return answer_to(_votes(word), self.text)

    def best_part(self, size: int) -> tuple[int, int]:
        """The span of at most `size` characters of the text that answers the query best."""
        return self._tokens.best_part(self.text, size)

    def summaries(self) -> Iterator[WordSummary]:
        """A row for each of `words`."""
        for word in self.words:
            start, end = self.answer(word)
            beside = "".join(dict.fromkeys(match.matched for match in word if not match.end))
            yield WordSummary(
                word=self.spelling(word),
                answer=self.text[start:end] or beside,
                is_beside_text=start == end and bool(beside),
                is_missing=self.is_missing(word),
                similarity=self.similarity(word),
                bm25=sum(match.bm25 for match in word),
                contribution=sum(match.contribution for match in word),
            )

    def runs(self, size: int) -> Iterator[Run]:
        """The best part of the text, cut at each highlight, with ellipses where it is cut short."""
        position, end = self.best_part(size)
        if position > 0:
            yield Run("…")
        for highlight in self.highlights:
            first = max(highlight.start, position)
            last = min(highlight.end, end)
            if first < last:
                yield Run(self.text[position:first])
                yield Run(self.text[first:last], highlight.query_word)
                position = last
        yield Run(self.text[position:end].rstrip())
        if end < len(self.text):
            yield Run("…")

    # Rendering is imported on use, as rich takes a while to load.

    def __str__(self) -> str:
        from colplug.explain.rendering import as_text

        return as_text(self)

    def __rich__(self) -> "RenderableType":
        from colplug.explain.rendering import for_terminal

        return for_terminal(self)

    def _repr_html_(self) -> str:
        from colplug.explain.rendering import as_html

        if self._page is None or not self._page.encoder.is_visual_model:
            return as_html(self)
        from colplug.images.files import as_jpeg

        address = f"data:image/jpeg;base64,{as_jpeg(self.draw()).base64}"
        return f'{as_html(self)}<img alt="Heat maps" style="max-width:100%" src="{address}">'


def _votes(word: list[Match]) -> list[Vote]:
    return [(match.start, match.end, len(match.query_token), match.similarity) for match in word]
