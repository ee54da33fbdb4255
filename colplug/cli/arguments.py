"""The arguments that several commands share, and their conversion for the library."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

from colplug.collection import Collection
from colplug.encoding.encoder import DEFAULT_MODEL, Encoder
from colplug.errors import CollectionNotFoundError
from colplug.passages import Mode
from colplug.settings import Storage

DEFAULT_NAME = "passages"

Uri = Annotated[str, Argument(help="The collection's folder, or an s3:// address.")]
Name = Annotated[str, Option(help="The table's name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
SearchMode = Annotated[
    Mode | None, Option(help="By meaning (maxsim), by BM25 (text), or by both, the default.")
]
Count = Annotated[int, Option("-k", "--k", min=1, help="How many passages.")]
MinScore = Annotated[float | None, Option(help="Leave out hits that score less.")]
PerSource = Annotated[int | None, Option(min=1, help="The most hits from one document.")]
Model = Annotated[
    str | None, Option(help='"fast", "multilingual", or a model\'s Hugging Face name or folder.')
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow the model to run Python code of its own.")
]
StorageKind = Annotated[Storage | None, Option(help="How a new table stores vectors.")]
PoolFactor = Annotated[float | None, Option(help="Store this many times fewer vectors.")]


def model_argument(
    uri: str | None, name: str, model: str | None, trust_remote_code: bool
) -> str | Encoder | None:
    """What to pass as `model=`. Only an `Encoder` carries trust, and a table never records it."""
    if not trust_remote_code:
        return model
    try:
        with Collection(uri, name, create=False) as kb:
            recorded = kb.settings
    except CollectionNotFoundError:
        return Encoder(model or DEFAULT_MODEL, trust_remote_code=True)
    is_the_same = Encoder(model or recorded.model).settings.model == recorded.model
    return Encoder(
        model or recorded.model,
        revision=recorded.revision if is_the_same else None,
        window=recorded.window,
        overlap=recorded.overlap,
        trust_remote_code=True,
    )


def given(**options: Any) -> Any:
    """The options that the user gave, so that the library's defaults hold for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def as_typed(argument: str) -> str:
    """The argument as it was typed. Under an ASCII locale, other characters arrive escaped."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def json_object(argument: str | None, option: str) -> dict[str, Any] | None:
    """Parse an option's JSON. An empty string, from a shell variable that is not set, or `null`
    must not pass for no filter."""
    if argument is None:
        return None
    try:
        if isinstance(value := json.loads(as_typed(argument)), dict):
            return value
    except ValueError, RecursionError:
        pass
    message = f'{argument!r:.80} is not a JSON object, such as {{"topic": "billing"}}.'
    raise typer.BadParameter(message, param_hint=option)
