"""Derives a `ModelSpec` from a loaded model, and proves it against sentence-transformers."""

import json
from typing import get_args

import numpy as np
from tokenizers import AddedToken, Tokenizer

from colplug.encoding.reference import ReferenceModel
from colplug.encoding.spec import ModelSpec, Template
from colplug.encoding.torch_network import TorchNetwork
from colplug.encoding.vocabulary import describe_vocabulary
from colplug.encoding.windows import Splitter, Task, WindowSize
from colplug.errors import ModelError
from colplug.utils.arrays import Array

_MAX_POSITIONS = 8_192
_PROBE = "7319"  # Stands for the user's text. No template holds it, and any tokenizer keeps it.
_NEVER_CHOSEN = -1_000.0  # As the log probability of a Unigram piece.

# Short, because sentence-transformers cuts a longer text where colplug takes another window.
_SAMPLES: dict[Task, str] = {"query": "Red fox?", "document": "A tiger crossed the river, in 1911."}
_MIN_COSINE = 0.999  # Of each token. Only the order of float32 additions may differ.


def inspect_model(model: ReferenceModel) -> ModelSpec:
    """The model's spec. A model whose own vectors cannot be reproduced from it is refused."""
    try:
        spec = _describe(model)
        mismatches = [task for task in get_args(Task) if not _reproduces(model, spec, task)]
    except Exception as error:  # A model that is built in some new way can raise anything.
        raise ModelError(f"{model.name} cannot be run by colplug: {error!r}") from error
    if mismatches:
        raise ModelError(
            f"{model.name} cannot be run by colplug: its {mismatches[0]} vectors differ from those "
            "of sentence-transformers, so it has a step that colplug does not know. Use another "
            "model, or encode with sentence-transformers and pass vectors=."
        )
    return spec


def _describe(model: ReferenceModel) -> ModelSpec:
    tokenizer = Tokenizer.from_str(model.pipeline.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    query = _with_expansion(_template(model, tokenizer, "query"), model, tokenizer)
    passage = _template(model, tokenizer, "document")
    is_normalized = model.truncate_dim or model.modules("Normalize")
    return ModelSpec(
        tokenizer=_without_control_tokens(tokenizer, query.opening + passage.opening),
        vocabulary=describe_vocabulary(tokenizer, model.pipeline.tokenizer.unk_token_id),
        query=query,
        passage=passage,
        positions=_longest_window(model),
        dimension=model.dimension,
        weighted_queries=model.is_embedding_model or not is_normalized,
    )


def _template(model: ReferenceModel, tokenizer: Tokenizer, task: Task) -> Template:
    """Learn a template from how the model tokenizes its prompt and one word."""
    if "message" in getattr(model.pipeline[0], "modality_config", {}):
        # A chat template writes every marker as text, before and after the user's.
        rendered = tokenizer.decode(model.token_ids(_PROBE, task), skip_special_tokens=False)
        prompt, _, ending = rendered.rpartition(_PROBE)
        ids = tokenizer.encode(prompt + _PROBE, add_special_tokens=False).ids
        start = 0
        closing = tokenizer.encode(ending, add_special_tokens=False).ids
    else:
        prompt = model.prompt(task)
        sample = tokenizer.encode(prompt + _PROBE)
        from_text = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        ids = sample.ids[: from_text[-1] + 1]
        start = from_text[0]
        closing = sample.ids[len(ids) :]

    # Text cannot produce markers later, so the prompt up to its last marker is kept as ids.
    added = tokenizer.get_added_tokens_decoder()
    markers = [i for i in range(start, len(ids) - 1) if ids[i] in added]
    if markers:
        start = markers[-1] + 1
        prompt = prompt.rpartition(added[ids[markers[-1]]].content)[2]

    masks = [mask for mask in model.modules("MultiVectorMask") if task in mask.skiplist_tasks]
    skipped = [tokenizer.token_to_id(word) for mask in masks for word in mask.skiplist_words]
    return Template(
        opening=tuple(ids[:start]),
        prompt=prompt,
        closing=tuple(closing),
        skipped=tuple(token for token in skipped if token is not None),
    )


def _with_expansion(query: Template, model: ReferenceModel, tokenizer: Tokenizer) -> Template:
    """Add ColBERT's query expansion, which pads a short query with [MASK] tokens."""
    expansion = getattr(model.pipeline[0], "query_expansion", None)
    if not expansion:
        return query
    special_tokens = model.pipeline.tokenizer
    token = expansion["token"] or special_tokens.mask_token or special_tokens.eos_token
    changes = {
        "expand_to": expansion["length"],
        "expand_with": tokenizer.token_to_id(token),
        "expansion_attended": expansion["attend"],
    }
    return query.model_copy(update=changes)


def _without_control_tokens(tokenizer: Tokenizer, opening: tuple[int, ...]) -> str:
    """The tokenizer as JSON, changed so that a literal "[Q]" or "</s>" in a text stays text."""
    # A marker may be an ordinary added token. `Splitter` ignores only the special ones.
    added = tokenizer.get_added_tokens_decoder()
    markers = [added[token].content for token in opening if token in added]
    tokenizer.add_special_tokens([AddedToken(marker, special=True) for marker in markers])
    description = json.loads(tokenizer.to_str())
    if description["model"]["type"] == "Unigram":  # Its control tokens are ordinary pieces too.
        special = {token["content"] for token in description["added_tokens"] if token["special"]}
        description["model"]["vocab"] = [
            (piece, _NEVER_CHOSEN if piece in special else score)
            for piece, score in description["model"]["vocab"]
        ]
    return json.dumps(description, ensure_ascii=False)


def _longest_window(model: ReferenceModel) -> int:
    positions = int(getattr(model.backbone.config, "max_position_embeddings", _MAX_POSITIONS))
    embeddings = getattr(model.backbone, "embeddings", None)
    if hasattr(embeddings, "padding_idx"):
        positions -= 2  # RoBERTa and its kin count positions from after the padding token.
    if model.is_embedding_model:  # Its later positions were left out of its training.
        positions = min(positions, model.pipeline.max_seq_length or positions)
    return min(positions, _MAX_POSITIONS)


def _reproduces(model: ReferenceModel, spec: ModelSpec, task: Task) -> bool:
    """Whether colplug's own tokenizing and forward pass give the model's vectors for a sample."""
    # sentence-transformers keeps the vectors of unknown tokens, so they are kept here too.
    vocabulary = spec.vocabulary.model_copy(update={"unknown": None})
    splitter = Splitter(spec.model_copy(update={"vocabulary": vocabulary}))
    window = splitter.split([_SAMPLES[task]], task, WindowSize(spec.positions, overlap=0))[0][0]
    ours = TorchNetwork(model).run([window])[0][window.kept]
    theirs = model.encode(_SAMPLES[task], task)
    if ours.shape != theirs.shape:
        return False
    cosines = (_unit(ours) * _unit(theirs)).sum(axis=1)
    return bool(cosines.min() >= _MIN_COSINE)


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit
