"""A checkpoint as sentence-transformers loads it: the float32 reference, and the GPU path."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sentence_transformers import MultiVectorEncoder
from tokenizers import AddedToken, Tokenizer
from transformers.utils.logging import set_tqdm_hook

from colplug.encoding.checkpoint import Checkpoint
from colplug.encoding.windows import ModelSpec, Template, Window
from colplug.errors import ModelError
from colplug.utils.arrays import TokenVectors

logger = logging.getLogger(__name__)

_CPU_BATCH_TOKENS = 1_024
_GPU_BATCH_TOKENS = 32_768
_MAX_POSITIONS = 8_192


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


@contextlib.contextmanager
def _quiet() -> Iterator[list[str]]:
    """Collect the notes that every ColBERT checkpoint causes, and show no bar for a short load."""
    reports: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        reports.append(record.getMessage())
        logger.debug("%s", reports[-1])
        return False

    names = "transformers.modeling_utils", "sentence_transformers.multi_vector_encoder.model"
    loggers = [logging.getLogger(name) for name in names]
    hook = set_tqdm_hook(lambda bar, given, options: bar(*given, **options | {"disable": True}))
    for each in loggers:
        each.addFilter(collect)
    try:
        yield reports
    finally:
        set_tqdm_hook(hook)
        for each in loggers:
            each.removeFilter(collect)


class TorchNetwork:
    """The checkpoint's backbone and head. Markers, expansion and skip lists go in the recipe."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        folder = checkpoint.fetch()
        try:
            with _quiet() as reports:
                self._model: Any = MultiVectorEncoder(
                    str(folder),
                    device=device,
                    local_files_only=True,
                    trust_remote_code=checkpoint.trust_remote_code,
                    model_kwargs={"dtype": torch.float32},
                ).eval()
        except Exception as error:
            raise ModelError(f"{checkpoint.name} could not be loaded: {error}") from error
        # transformers fills a missing weight with random numbers, and only logs it.
        lines = (line for report in reports for line in report.splitlines())
        if any("MISSING" in line and "|" in line and "pooler" not in line for line in lines):
            raise ModelError(f"{checkpoint.name} lacks some of its weights.\n{''.join(reports)}")
        self.device, self.precision = device, "float32"
        self.backbone: Any = self._model[0].model
        self.batch_tokens = _CPU_BATCH_TOKENS if device == "cpu" else _GPU_BATCH_TOKENS
        self._head = self._modules("Dense")

    def set_precision(self, precision: str) -> None:
        self._model.to(getattr(torch, precision))
        self.precision = precision

    def project(self, states: torch.Tensor) -> torch.Tensor:
        features = {"token_embeddings": states}
        for layer in self._head:
            features = layer(features)
        return features["token_embeddings"][..., : self._model.truncate_dim]

    def run(self, windows: Sequence[Window]) -> list[TokenVectors]:
        """Each window's vectors, not yet normalized. Batches hold windows of similar length."""
        waiting = sorted(range(len(windows)), key=lambda i: -len(windows[i].ids))
        found: dict[int, TokenVectors] = {}
        while len(found) < len(waiting):
            longest = len(windows[waiting[len(found)]].ids)
            batch = waiting[len(found) : len(found) + max(1, self.batch_tokens // longest)]
            try:
                found.update(zip(batch, self._forward([windows[i] for i in batch]), strict=True))
            except RuntimeError as error:
                # CUDA has an error class for this, but Apple's backend has only the message.
                if "out of memory" not in str(error) or len(batch) == 1:
                    raise
                self.batch_tokens = len(batch) // 2 * longest
                logger.info("Out of memory: batches now hold %d tokens.", self.batch_tokens)
        return [found[i] for i in range(len(windows))]

    def _forward(self, windows: Sequence[Window]) -> list[TokenVectors]:
        ids = np.zeros((len(windows), len(windows[0].ids)), np.int64)
        seen = np.zeros_like(ids)
        for row, window in enumerate(windows):
            ids[row, : len(window.ids)] = window.ids
            seen[row, : window.seen] = 1
        with torch.inference_mode():
            states = self.backbone(
                input_ids=torch.from_numpy(ids).to(self.device),
                attention_mask=torch.from_numpy(seen).to(self.device),
            )[0]
            vectors = self.project(states).float().cpu().numpy()
        return [vectors[row, : len(window.ids)] for row, window in enumerate(windows)]

    def recipe(self) -> ModelSpec:
        loaded, prompts = self._model.tokenizer, self._model.prompts
        tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        tokenizer.no_padding()
        passage_prompt = prompts.get("document") or prompts.get("passage") or ""
        passage = self._frame(tokenizer, passage_prompt, "document")
        query = self._frame(tokenizer, prompts.get("query") or "", "query")
        if expansion := self._model[0].query_expansion:
            token = expansion["token"] or loaded.mask_token or loaded.eos_token
            changes = {
                "expand_to": expansion["length"],
                "expand_with": tokenizer.token_to_id(token),
                "expansion_seen": expansion["attend"],
            }
            query = query.model_copy(update=changes)
        # A marker may be an ordinary added token, which the same characters in a text would match.
        added = tokenizer.get_added_tokens_decoder()
        markers = [added[i].content for i in query.opening + passage.opening if i in added]
        tokenizer.add_special_tokens([AddedToken(marker, special=True) for marker in markers])
        positions = getattr(self.backbone.config, "max_position_embeddings", _MAX_POSITIONS)
        if hasattr(getattr(self.backbone, "embeddings", None), "padding_idx"):
            positions -= 2  # RoBERTa and its kin count positions from after the padding token.
        return ModelSpec(
            tokenizer=tokenizer.to_str(),
            query=query,
            passage=passage,
            positions=min(positions, _MAX_POSITIONS),
            dimension=self._model.truncate_dim or self._model.get_embedding_dimension(),
            normalize=bool(self._modules("Normalize") or self._model.truncate_dim),
        )

    def _frame(self, tokenizer: Tokenizer, prompt: str, task: str) -> Template:
        """Learn the frame from how the checkpoint tokenizes a prompt and one word."""
        sample = tokenizer.encode(prompt + "x")
        text = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        start, added = text[0], tokenizer.get_added_tokens_decoder()
        while start < text[-1] and sample.ids[start] in added:
            start += 1
        if start > text[0]:
            marker = added[sample.ids[start - 1]].content
            prompt = prompt[prompt.rindex(marker) + len(marker) :]
        masks = [mask for mask in self._modules("MultiVectorMask") if task in mask.skiplist_tasks]
        skipped = [tokenizer.token_to_id(word) for mask in masks for word in mask.skiplist_words]
        return Template(
            opening=sample.ids[:start],
            prompt=prompt,
            closing=sample.ids[text[-1] + 1 :],
            skipped=[token for token in skipped if token is not None],
        )

    def _modules(self, kind: str) -> list[Any]:
        return [module for module in self._model if type(module).__name__ == kind]
