"""A checkpoint as sentence-transformers loads it, which is the standard for every other path."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from transformers.utils.logging import set_tqdm_hook

from colplug.encoding import hub
from colplug.encoding.checkpoint import Checkpoint
from colplug.encoding.layout import card_prompts
from colplug.encoding.windows import Task
from colplug.errors import ModelError
from colplug.utils.arrays import TokenVectors
from colplug.utils.cores import cores

logger = logging.getLogger(__name__)

_NOISY_LOGGERS = (
    "transformers.modeling_utils",
    "sentence_transformers.multi_vector_encoder.model",
)
PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}


class ReferenceModel:
    """The backbone and the head of a checkpoint, in float32. An embedding model has no head."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.name = checkpoint.name
        self.device = device
        self.is_embedding_model = checkpoint.kind == "embedding"
        self.pipeline = load_pipeline(checkpoint, device, torch.float32)
        self.backbone: Any = getattr(self.pipeline[0], "auto_model", None)
        if self.backbone is None:
            raise ModelError(f"{self.name} has no transformer, so it gives no token vectors.")
        self.head = [] if self.is_embedding_model else self.modules("Dense")
        self.truncate_dim = None if self.is_embedding_model else self.pipeline.truncate_dim
        self._card_prompts = card_prompts(checkpoint.folder)

    @property
    def dimension(self) -> int:
        if self.is_embedding_model:
            return int(self.backbone.config.hidden_size)
        return int(self.truncate_dim or self.pipeline.get_embedding_dimension())

    def modules(self, class_name: str) -> list[Any]:
        return [module for module in self.pipeline if type(module).__name__ == class_name]

    def prompt(self, task: Task) -> str:
        """What goes before a text. For a ColBERT checkpoint it begins with the marker."""
        prompts = self.pipeline.prompts | self._card_prompts
        return next((prompts[name] for name in PROMPT_NAMES[task] if prompts.get(name)), "")

    def project(self, states: torch.Tensor) -> torch.Tensor:
        """Pass the backbone's (..., hidden) states through the head."""
        features = {"token_embeddings": states}
        for layer in self.head:
            features = layer(features)
        return features["token_embeddings"][..., : self.truncate_dim]

    def token_ids(self, text: str, task: Task) -> list[int]:
        """The input that sentence-transformers itself makes of a text."""
        features = self.pipeline.preprocess([text], prompt=self.prompt(task), task=task)
        ids: list[int] = features["input_ids"][0].tolist()
        return ids

    def encode(self, text: str, task: Task) -> TokenVectors:
        """The token vectors that sentence-transformers itself gives for a short text."""
        encode = self.pipeline.encode_query if task == "query" else self.pipeline.encode_document
        [vectors] = encode(
            [text],
            prompt=self.prompt(task),
            output_value="token_embeddings",
            show_progress_bar=False,
        )
        return torch.as_tensor(vectors).float().cpu().numpy()


def load_pipeline(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> Any:
    """The checkpoint in sentence-transformers, unless some of its weights are missing."""
    folder = checkpoint.fetch()
    if torch.get_num_threads() > cores():  # torch takes no notice of a container's quota.
        torch.set_num_threads(cores())
    pipeline_class = SentenceTransformer if checkpoint.kind == "embedding" else MultiVectorEncoder
    try:
        with hub.client_settings(), _collected_notes() as notes:
            pipeline: Any = pipeline_class(
                str(folder),
                device=device,
                # Trusted code may live in a second repository, which transformers then fetches.
                local_files_only=not checkpoint.trust_remote_code,
                trust_remote_code=checkpoint.trust_remote_code,
                model_kwargs={"dtype": dtype},
            )
    except Exception as error:
        raise ModelError(f"{checkpoint.name} could not be loaded: {error}") from error
    # transformers fills a missing weight with random numbers, and only logs a table of them.
    lines = (line for note in notes for line in note.splitlines())
    if any("MISSING" in line and "|" in line and "pooler" not in line for line in lines):
        raise ModelError(f"{checkpoint.name} lacks some of its weights.\n{''.join(notes)}")
    # A collection's `pool_factor` decides whether tokens are merged, not the checkpoint.
    for index in reversed(range(len(pipeline))):
        if type(pipeline[index]).__name__.endswith("TokenPooling"):
            del pipeline[index]
    return pipeline.eval()


@contextlib.contextmanager
def _collected_notes() -> Iterator[list[str]]:
    """Collect the notes that every ColBERT checkpoint causes, and show no bar for a short load."""
    notes: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        notes.append(record.getMessage())
        logger.debug("%s", notes[-1])
        return False

    def hidden_bar(make_bar: Any, arguments: Any, options: Any) -> Any:
        return make_bar(*arguments, **options | {"disable": True})

    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    previous_hook = set_tqdm_hook(hidden_bar)
    for each in loggers:
        each.addFilter(collect)
    try:
        yield notes
    finally:
        set_tqdm_hook(previous_hook)
        for each in loggers:
            each.removeFilter(collect)
