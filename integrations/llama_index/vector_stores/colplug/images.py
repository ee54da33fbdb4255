"""Finds the image that a node holds or names. An address is never fetched."""

import base64
from pathlib import Path

from llama_index.core.schema import BaseNode, ImageNode, Node


def has_image(node: BaseNode) -> bool:
    return any(_sources(node))


def image_in(node: BaseNode) -> bytes | Path | None:
    """The node's image, as its bytes or its path. A node of text has none."""
    data, path, url = _sources(node)
    if not data and url and url.startswith("data:"):
        data = url.partition(";base64,")[2]
    if data:
        return base64.b64decode(data)
    if path:
        return Path(path)
    if url:
        raise ValueError(
            f"The node {node.node_id!r} has only an image_url, and colplug downloads nothing. "
            "Give it image or image_path."
        )
    return None


def _sources(node: BaseNode) -> tuple[str | bytes | None, str | Path | None, str | None]:
    """The base64, the path and the address of a node's image."""
    if isinstance(node, ImageNode):
        return node.image, node.image_path, node.image_url
    if isinstance(node, Node) and (resource := node.image_resource):
        return resource.data, resource.path, str(resource.url or "")
    return None, None, None
