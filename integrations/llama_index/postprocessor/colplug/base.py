"""The core's reranker as a node postprocessor."""

from pathlib import Path
from typing import Any

from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import BaseNode, MetadataMode, NodeWithScore, QueryBundle
from llama_index.vector_stores.colplug.images import has_image, image_in
from pydantic import Field, PrivateAttr

from colplug import Reranker
from colplug.adapters import Model

_OLD_SCORE = "retrieval_score"
_CACHE_BYTES = 256 << 20


class ColplugRerank(BaseNodePostprocessor):
    """Orders any retriever's nodes by MaxSim, and keeps the best `top_n`. It needs no table.

    Args:
        top_n: With `None`, all are kept.
        model: A late-interaction checkpoint's name or folder, or an `Encoder`.
        keep_retrieval_score: Put each node's earlier score in `metadata["retrieval_score"]`.
        cache_bytes: The memory for the vectors of recently seen nodes.
    """

    top_n: int | None = Field(ge=1)
    model: str = Field(frozen=True)
    keep_retrieval_score: bool
    cache_bytes: int = Field(frozen=True)
    _reranker: Reranker = PrivateAttr()

    def __init__(
        self,
        top_n: int | None = 5,
        model: Model | None = None,
        *,
        keep_retrieval_score: bool = False,
        cache_bytes: int = _CACHE_BYTES,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        reranker = Reranker(model, cache_bytes=cache_bytes)
        fields: dict[str, Any] = {
            "top_n": top_n,
            "model": reranker.encoder.settings.model,
            "keep_retrieval_score": keep_retrieval_score,
            "cache_bytes": cache_bytes,
        }
        super().__init__(callback_manager=callback_manager or CallbackManager(), **fields)
        self._reranker = reranker

    @classmethod
    def class_name(cls) -> str:
        return "ColplugRerank"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise ValueError("Reranking needs the query. Pass query_str or query_bundle.")
        payload: dict[str, Any] = {
            EventPayload.NODES: nodes,
            EventPayload.MODEL_NAME: self.model,
            EventPayload.QUERY_STR: query_bundle.query_str,
            EventPayload.TOP_K: self.top_n,
        }
        with self.callback_manager.event(CBEventType.RERANKING, payload=payload) as event:
            contents = [self._content(each.node) for each in nodes]
            order = self._reranker.rerank(query_bundle.query_str, contents, self.top_n)
            best = [self._rescored(nodes[i], score) for i, score in order]
            event.on_end(payload={EventPayload.NODES: best})
        return best

    def _content(self, node: BaseNode) -> str | bytes | Path:
        """A visual model reads a node's image, and any other its text."""
        if has_image(node) and self._reranker.encoder.is_visual_model and (image := image_in(node)):
            return image
        return node.get_content(MetadataMode.EMBED)

    def _rescored(self, given: NodeWithScore, score: float) -> NodeWithScore:
        node = given.node
        if self.keep_retrieval_score:
            hidden = ("excluded_embed_metadata_keys", "excluded_llm_metadata_keys")
            changes: dict[str, Any] = {name: [*getattr(node, name), _OLD_SCORE] for name in hidden}
            changes["metadata"] = node.metadata | {_OLD_SCORE: given.score}
            node = node.model_copy(update=changes)
        return given.model_copy(update={"node": node, "score": score})
