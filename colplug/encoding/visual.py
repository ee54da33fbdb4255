"""Runs a visual checkpoint through sentence-transformers: pages and text in one vector space."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from colplug.encoding.background_texts import BACKGROUND_TEXTS
from colplug.encoding.checkpoint import Checkpoint
from colplug.encoding.patches import Patches, lay_out
from colplug.encoding.prepared import cached_background
from colplug.encoding.protocol import Precision
from colplug.encoding.reference import PROMPT_NAMES, load_pipeline
from colplug.encoding.torch_network import device_turn
from colplug.encoding.visual_text import TextPreparer
from colplug.encoding.windows import Task, WindowSize
from colplug.errors import ModelError
from colplug.images.stored import StoredImage
from colplug.utils.arrays import Ints, TokenVectors
from colplug.utils.locks import RLock

MOST_QWEN_TOKENS = 1_024  # For one image. Some processors allow 16,384, which exhausts a GPU.
_GPU_BATCH_IMAGES = 4
_CPU_BATCH_TEXTS = 4
_GPU_BATCH_TEXTS = 32
_PIECE_SLACK = 4  # A piece that is tokenized by itself can come out a little longer.
_LEAST_WINDOW = 8
_TINY_LENGTH = 1e-12

_BACKGROUND_PAGES = 4
_PAGE_SIZE = (900, 1_200)
_PAGE_MARGIN = 40
_LINE_CHARACTERS = 90
_FONT_SIZE = 18


class _Output(NamedTuple):
    """What the model gives for one input."""

    vectors: TokenVectors
    ids: Ints  # Of each vector's token.
    features: dict[str, Any]


class VisualModel:
    """A model that gives a vector for each patch of an image, and for each token of a text."""

    def __init__(self, checkpoint: Checkpoint, device: str, precision: Precision) -> None:
        self.device = device
        on_cuda = device.startswith("cuda") and torch.cuda.is_bf16_supported(False)
        self.precision = "bfloat16" if on_cuda and precision == "auto" else "float32"
        self._key = checkpoint.fingerprint()
        self._lock = RLock()  # Tokenizers and some backbones keep state between calls.
        self._background: list[TokenVectors] | None = None
        self._batch_images = 1 if device == "cpu" else _GPU_BATCH_IMAGES
        self._batch_texts = _CPU_BATCH_TEXTS if device == "cpu" else _GPU_BATCH_TEXTS
        with device_turn(device):
            self._pipeline = load_pipeline(checkpoint, device, getattr(torch, self.precision))
        try:
            self._processor = self._pipeline.processor
            self._preparer = TextPreparer(self._processor)
            _cap_resolution(self._processor.image_processor)
            # A checkpoint that lacks its template, say, fails here and not in the midst of a write.
            self._pipeline.preprocess([Image.new("RGB", _PAGE_SIZE)], task="document")
            self.dimension = self._run([{"text": "a"}], "query")[0].vectors.shape[1]
            self._longest = {task: self._longest_piece(task) for task in ("query", "document")}
        except Exception as error:
            raise ModelError(f"{checkpoint.name} cannot read images and text: {error}") from error

    def encode(self, texts: Sequence[str], task: Task, size: WindowSize) -> list[TokenVectors]:
        """A (tokens, dimension) array for each text, with its pieces joined."""
        with self._lock:
            split = [self._preparer.pieces(text, self._fitted(size, task))[1] for text in texts]
        # A bare string that looked like an image's name or address would be opened or fetched.
        inputs = [{"text": piece.text} for pieces in split for piece in pieces]
        outputs = iter(self._in_batches(inputs, task, self._batch_texts))
        nothing = np.zeros((0, self.dimension), np.float32)
        return [np.concatenate([nothing, *(next(outputs) for _ in pieces)]) for pieces in split]

    def encode_images(self, images: Sequence[StoredImage]) -> list[TokenVectors]:
        """A (tokens, dimension) array for each image. Only one batch is decoded at a time."""
        return self._in_batches(images, "document", self._batch_images)

    def patches(self, image: StoredImage) -> Patches:
        pixels = image.open()
        [output] = self._run([pixels], "document")
        with self._lock:
            tokenizer = self._processor.tokenizer
            image_id = tokenizer.convert_tokens_to_ids(str(self._processor.image_token))
            vectors = output.vectors[output.ids == image_id]
            return lay_out(vectors, pixels, output.features, self._processor)

    def spans(self, text: str, task: Task, size: WindowSize) -> Ints:
        """The (start, end) in `text` of each vector's token; (0, 0) for one that is not from it."""
        with self._lock:
            plain, pieces = self._preparer.pieces(text, self._fitted(size, task))
            parts = [self._preparer.spans(piece, self._ids(piece.text, task)) for piece in pieces]
        plain_spans = np.concatenate([np.zeros((0, 2), np.int64), *parts])
        spans = plain.original_spans(plain_spans)
        spans[plain_spans[:, 1] == 0] = 0
        return spans

    def unknown_share(self, text: str) -> float:
        """These models spell what they have no token for in bytes, so they read every letter."""
        return 0.0

    def background(self) -> list[TokenVectors]:
        """The background paragraphs as pages, since text matches a page less than it does text."""

        def encode() -> list[TokenVectors]:
            shares = (BACKGROUND_TEXTS[i::_BACKGROUND_PAGES] for i in range(_BACKGROUND_PAGES))
            return [self._run([_page_of(texts)], "document")[0].vectors for texts in shares]

        if self._background is None:
            self._background = cached_background(self._key, self.precision, encode)
        return self._background

    def _in_batches(self, inputs: Sequence[Any], task: Task, size: int) -> list[TokenVectors]:
        vectors: list[TokenVectors] = []
        while batch := inputs[len(vectors) : len(vectors) + size]:
            opened = [each.open() if isinstance(each, StoredImage) else each for each in batch]
            try:
                vectors += [output.vectors for output in self._run(opened, task)]
            except RuntimeError as error:
                if "out of memory" not in str(error) or len(batch) == 1:
                    raise
                size = len(batch) // 2
        return vectors

    def _run(self, inputs: list[Any], task: Task) -> list[_Output]:
        """One batch, all images or all texts."""
        with self._lock, device_turn(self.device):
            results = self._pipeline.encode(
                inputs,
                prompt=self._prompt(task),
                task=task,
                batch_size=len(inputs),
                output_value=None,
                show_progress_bar=False,
            )
            return list(map(_output_of, results))

    def _ids(self, text: str, task: Task) -> list[int]:
        """The tokens that get a vector, found without running the model."""
        inputs = [{"text": text}]
        features = self._pipeline.preprocess(inputs, prompt=self._prompt(task), task=task)
        for module in self._pipeline:
            if type(module).__name__ == "MultiVectorMask":
                features = module(features, task=task)
        ids: list[int] = features["input_ids"][features["attention_mask"].bool()].tolist()
        return ids

    def _prompt(self, task: Task) -> str | None:
        prompts = self._pipeline.prompts
        return next((prompts[name] for name in PROMPT_NAMES[task] if prompts.get(name)), None)

    def _longest_piece(self, task: Task) -> int:
        """The most tokens of text that fit beside the template, before the checkpoint cuts it."""
        transformer = self._pipeline[0]
        own = transformer.query_length if task == "query" else transformer.document_length
        room = (own or transformer.max_seq_length) - len(self._ids("a", task)) - _PIECE_SLACK
        return max(int(room), _LEAST_WINDOW)

    def _fitted(self, size: WindowSize, task: Task) -> WindowSize:
        return WindowSize(min(size.tokens, self._longest[task]), size.overlap)


def _output_of(features: dict[str, Any]) -> _Output:
    kept = features["attention_mask"].bool()
    vectors = features["token_embeddings"][kept].float().cpu().numpy()
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _TINY_LENGTH)
    return _Output(vectors, features["input_ids"][kept].cpu().numpy(), features)


def _cap_resolution(settings: Any) -> None:
    """Qwen's processors call the most pixels that an image may keep its `longest_edge`."""
    if hasattr(settings, "merge_size"):
        most_pixels = MOST_QWEN_TOKENS * (settings.patch_size * settings.merge_size) ** 2
        settings.size["longest_edge"] = min(settings.size["longest_edge"], most_pixels)


def _page_of(paragraphs: Sequence[str]) -> Image.Image:
    page = Image.new("RGB", _PAGE_SIZE, "white")
    text = "\n\n".join(textwrap.fill(paragraph, _LINE_CHARACTERS) for paragraph in paragraphs)
    ImageDraw.Draw(page).text((_PAGE_MARGIN, _PAGE_MARGIN), text, "black", font_size=_FONT_SIZE)
    return page
