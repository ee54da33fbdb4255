"""Nodes as passages, and back. Metadata stays the user's own, and the rest goes in the extras."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llama_index.core.schema import (
    BaseNode,
    Document,
    ImageDocument,
    ImageNode,
    IndexNode,
    MediaResource,
    MetadataMode,
    Node,
    NodeRelationship,
    ObjectType,
    RelatedNodeInfo,
    TextNode,
)
from llama_index.vector_stores.colplug.images import has_image, image_in

from colplug import Collection, Passage
from colplug.adapters import StoredImage
from colplug.tool import HIDDEN_KEYS

_EXTRAS = "llama_index"
# A table can name only these, so reading one never imports anything.
_CLASSES: dict[str, type[BaseNode]] = {
    kind.__name__: kind for kind in (TextNode, IndexNode, ImageNode, Node, Document, ImageDocument)
}
_TYPES = {kind.value: kind for kind in ObjectType}
# The fields that have a place of their own in a passage, or are not stored.
_APART = {"id_", "text", "metadata", "embedding", "relationships", "obj", HIDDEN_KEYS}
# Each class's other fields, with their defaults. Only a value that differs is stored.
_DEFAULTS = {
    kind: {
        name: field.get_default(call_default_factory=True)
        for name, field in kind.model_fields.items()
        if name not in _APART
    }
    for kind in _CLASSES.values()
}


def to_passages(nodes: Iterable[BaseNode], collection: Collection) -> list[Passage]:
    """Unchecked passages. A visual model reads a node's image, and any other its text."""
    passages = []
    for node in nodes:
        passage = to_passage(node)
        if has_image(node) and (collection.is_visual or collection.settings.images):
            saved = passage.extras[_EXTRAS]
            saved.pop("image", None)  # The table has a column for it.
            if str(saved.get("image_url")).startswith("data:"):
                del saved["image_url"]
            saved.get("image_resource", {}).pop("data", None)
            passage = passage.model_copy(update={"image": image_in(node)})
        passages.append(passage)
    return passages


def to_passage(node: BaseNode) -> Passage:
    """An unchecked passage: the collection checks it, and names it in any error."""
    kind = next((base for base in type(node).__mro__ if base in _DEFAULTS), None)
    if kind is None:
        raise TypeError(f"Expected a LlamaIndex node or document, not a {type(node).__name__}.")
    saved: dict[str, Any] = {"class": kind.__name__}
    for name, default in _DEFAULTS[kind].items():
        if isinstance(value := getattr(node, name), MediaResource):
            saved[name] = _dump_resource(value, text_is_stored=name == "text_resource")
        elif value != default:
            saved[name] = value
    if node.relationships:
        saved["relationships"] = {
            relation.value: _map_links(_dump_link, links, node)
            for relation, links in node.relationships.items()
        }
    # An engine or a retriever cannot be stored. The index keeps those in its object map.
    if isinstance(node, IndexNode) and isinstance(node.obj, BaseNode | str | dict | list):
        inner = node.obj if isinstance(node.obj, BaseNode) else TextNode(text=str(node.obj))
        saved["obj"] = to_passage(inner).model_dump(include={"id", "text", "metadata", "extras"})
    extras: dict[str, Any] = {_EXTRAS: saved}
    if node.excluded_llm_metadata_keys:
        extras[HIDDEN_KEYS] = node.excluded_llm_metadata_keys
    source = node.source_node
    if source is None and isinstance(node, Document):
        source = node.as_related_node_info()
    return Passage.model_construct(
        id=node.node_id,
        text=node.get_content(MetadataMode.NONE),
        metadata=node.metadata,
        encoded_text=node.get_content(MetadataMode.EMBED),
        source=source.node_id if source else None,
        source_hash=source.hash if source else None,
        extras=extras,
    )


def with_others_extras(old: Passage, new: Passage) -> Passage:
    """The new passage, with the extras that other code keeps in its row and a node cannot hold."""
    others = {key: value for key, value in old.extras.items() if key not in (_EXTRAS, HIDDEN_KEYS)}
    return new.model_copy(update={"extras": others | new.extras})


def to_nodes(passages: Sequence[Passage], collection: Collection) -> list[BaseNode]:
    """The passages as nodes, with the images of those that have one."""
    return list(map(to_node, passages, collection.image_files(passages), strict=True))


def to_node(passage: Passage, image: StoredImage | None = None) -> BaseNode:
    """The node that was stored. One from elsewhere is a `TextNode`, or an `ImageNode`."""
    fields = {"id_": passage.id, "metadata": passage.metadata, **passage.extras.get(_EXTRAS, {})}
    if hidden := passage.extras.get(HIDDEN_KEYS):
        fields[HIDDEN_KEYS] = hidden
    if "relationships" in fields:
        fields["relationships"] = {
            relation: _map_links(_load_link, links, passage)
            for relation, links in fields["relationships"].items()
        }
    elif passage.source is not None and "class" not in fields:
        source = RelatedNodeInfo(
            node_id=passage.source, node_type=ObjectType.DOCUMENT, hash=passage.source_hash
        )
        fields["relationships"] = {NodeRelationship.SOURCE: source}
    if "obj" in fields:
        fields["obj"] = to_node(Passage(**fields["obj"]))
    kind = _CLASSES.get(fields.pop("class", ""), TextNode)
    if image and issubclass(kind, Node):
        stored = {"data": image.base64.encode(), "mimetype": image.mime_type}
        fields["image_resource"] = fields.get("image_resource", {}) | stored
    elif image:
        kind = ImageNode
        fields |= {"image": image.base64, "image_mimetype": image.mime_type}
    if "text_resource" in fields:
        fields["text_resource"] = {"text": passage.text, **fields["text_resource"]}
    elif issubclass(kind, TextNode):
        fields["text"] = passage.text
    return kind(**fields)


def _dump_resource(resource: MediaResource, *, text_is_stored: bool) -> dict[str, Any]:
    saved = resource.model_dump(mode="json", exclude_none=True)
    if resource.data is not None:  # The model leaves it out of its own dump.
        saved["data"] = resource.data.decode()
    if text_is_stored and saved.pop("text", None) is None:
        saved["text"] = None
    return saved


def _map_links(convert: Callable[[Any, Any], Any], links: Any, owner: BaseNode | Passage) -> Any:
    """Convert what a relationship holds, which is one link or a list of them."""
    if isinstance(links, list):
        return [convert(link, owner) for link in links]
    return convert(links, owner)


def _dump_link(link: RelatedNodeInfo, node: BaseNode) -> dict[str, Any]:
    """A link as plain values, less its metadata where that repeats the node's, as is usual."""
    saved: dict[str, Any] = {
        "node_id": link.node_id,
        "node_type": link.node_type,
        "hash": link.hash,
    }
    if repr(link.metadata) != repr(node.metadata):  # Unlike ==, this minds order and types.
        saved["metadata"] = link.metadata
    return saved


def _load_link(saved: dict[str, Any], passage: Passage) -> RelatedNodeInfo:
    return RelatedNodeInfo(
        node_id=saved["node_id"],
        node_type=_TYPES.get(saved["node_type"], saved["node_type"]),
        hash=saved["hash"],
        metadata=saved.get("metadata", passage.metadata),
    )
