"""What a caller can ask of a search. Each option, with its default, is written only here."""

from typing import Annotated, TypedDict

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, with_config

from colplug.passages import Mode

_AtLeastOne = Annotated[int, Field(ge=1)]


@with_config(ConfigDict(title="search"))
class SearchOptions(TypedDict, total=False):
    """The keyword arguments of every search method."""

    mode: Annotated[Mode | None, Field(default=None)]
    """Rank by "maxsim", by BM25 ("text"), or by both ("hybrid"). Text defaults to both."""
    min_score: Annotated[float | None, Field(default=None, allow_inf_nan=False)]
    """Leave out hits that score less. `RELEVANT_SCORE` is a value to start from."""
    per_source: Annotated[int | None, Field(default=None, ge=1)]
    """Return at most this many hits from one document."""
    exact: Annotated[bool, Field(default=False)]
    """Score every passage, not a shortlist."""
    effort: Annotated[float, Field(default=1.0, ge=0.01, le=1_000)]
    """Above 1, the search is slower and misses less."""
    highlights: Annotated[bool, Field(default=False)]
    """Give each hit the spans of its text that answer the query."""


class Mmr(BaseModel):
    """Maximal marginal relevance: choose unlike passages out of the best `fetch_k`."""

    model_config = ConfigDict(frozen=True, title="search")

    fetch_k: _AtLeastOne
    lambda_mult: Annotated[float, Field(ge=0, le=1)]
    """The weight of relevance against novelty."""


class _Count(BaseModel):
    model_config = ConfigDict(title="search")

    k: _AtLeastOne


_OPTIONS = TypeAdapter(SearchOptions)
_DEFAULTS = _OPTIONS.validate_python({})


def checked_options(given: SearchOptions) -> SearchOptions:
    """The options, validated, with a default for each that is left out."""
    if not given:
        return _DEFAULTS.copy()
    if unknown := given.keys() - SearchOptions.__annotations__.keys():
        raise TypeError(
            f"A search has no option {min(unknown)!r}. It takes k, filter, "
            f"{', '.join(SearchOptions.__annotations__)}."
        )
    return _OPTIONS.validate_python(given)


def checked_k(k: int) -> int:
    return k if type(k) is int and k >= 1 else _Count(k=k).k
