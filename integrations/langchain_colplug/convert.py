"""LangChain's documents and filters, to and from the core's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from langchain_core.documents import Document

from colplug import Collection, Passage, limits
from colplug.adapters import StoredImage, like
from colplug.filters import Filter, Predicate, all_of, parse_filter
from langchain_colplug.images import (
    AS_CHROMA,
    ImageDocument,
    has_text_layer,
    image_fields,
    image_in,
)

DocumentFilter = Filter | Mapping[str, Any] | Callable[[Any], object]
"""A dict, a tree from `colplug.filters`, or a function of a document or of its metadata."""


def to_documents(passages: Sequence[Passage], collection: Collection) -> list[Document]:
    """The passages as documents, with the images of those that have one."""
    return list(map(_to_document, passages, collection.image_files(passages), strict=True))


def _to_document(passage: Passage, image: StoredImage | None) -> Document:
    if image is None:
        return Document(passage.text, id=passage.id, metadata=passage.metadata)
    fields = image_fields(image)
    is_as_chroma = not passage.text and AS_CHROMA.items() <= passage.extras.items()
    content = fields["base64"] if is_as_chroma else passage.text
    return ImageDocument(page_content=content, id=passage.id, metadata=passage.metadata, **fields)


def to_passages(
    documents: Iterable[Document], ids: Iterable[str | None] | None, collection: Collection
) -> Iterable[Passage]:
    """Unchecked passages. A list stays a list, so that the core checks it whole before writing."""
    if isinstance(documents, Document):  # It can be iterated, over its fields.
        raise TypeError("documents must be a list, not a single Document.")
    limits.check_many(documents, "documents")
    if isinstance(documents, Sized) and isinstance(ids, list) and len(documents) != len(ids):
        raise ValueError(f"There are {len(documents):,} documents but {len(ids):,} ids.")

    pairs: Iterator[tuple[Document, str | None]]
    if ids is None:
        pairs = ((document, None) for document in documents)
    else:
        pairs = zip(documents, limits.check_many(ids, "ids"), strict=True)
    passages = (_to_passage(index, *pair, collection) for index, pair in enumerate(pairs))
    return like(documents, passages)


def _to_passage(
    index: int, document: Document, given_id: str | None, collection: Collection
) -> Passage:
    if not isinstance(document, Document):
        raise TypeError(f"Item {index} must be a Document, not a {type(document).__name__}.")
    fields: dict[str, Any] = {"text": document.page_content, "metadata": document.metadata}
    if given_id is not None:
        fields["id"] = given_id
    elif document.id:
        fields["id"] = document.id
    fields["extras"] = {}
    image = image_in(document)
    if image and (isinstance(document, ImageDocument) or collection.is_visual):
        fields["image"] = image
        if not has_text_layer(document):
            fields |= {"text": "", "extras": AS_CHROMA}
    return Passage.model_construct(**fields)


class _Candidate(dict[str, Any]):
    """What a filter function gets: FAISS's read a dict, and InMemoryVectorStore's a document."""

    def __init__(self, passage: Passage) -> None:
        super().__init__(passage.metadata)
        self.id = passage.id
        self.page_content = passage.text
        self.metadata = passage.metadata


def to_tree(
    *filters: DocumentFilter | None, where_document: Mapping[str, Any] | None = None
) -> Filter | None:
    """All the given filters together, or `None` if there is none."""
    text = None if where_document is None else _on_text(where_document, 0)
    return all_of(*map(_parse, (*filters, text)))


def _parse(given: DocumentFilter | None) -> Filter | None:
    if callable(given):
        return Predicate(lambda passage: given(_Candidate(passage)))
    return parse_filter(given)


def _on_text(given: Any, depth: int) -> Any:
    """Chroma's `where_document` as a filter on `$text`. The core refuses what is malformed."""
    if not isinstance(given, Mapping) or not given or depth > limits.FILTER_DEPTH:
        return given
    parts: list[dict[str, Any]] = []
    for operator, value in given.items():
        if operator in ("$and", "$or") and isinstance(value, list):
            parts.append({operator: [_on_text(part, depth + 1) for part in value]})
        else:
            parts.append({"$text": {operator: value}})
    return parts[0] if len(parts) == 1 else {"$and": parts}
