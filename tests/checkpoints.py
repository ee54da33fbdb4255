"""Tiny checkpoints with random weights, in each layout. They match passages by shared tokens."""

import json
import string

import torch
from safetensors.torch import save_file
from sentence_transformers import MultiVectorEncoder
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    BertConfig,
    BertModel,
    ModernBertConfig,
    ModernBertModel,
    PreTrainedTokenizerFast,
    XLMRobertaConfig,
    XLMRobertaModel,
)

HIDDEN = 64
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [
    "apple",
    "banana",
    "cherry",
    "delta",
    "eagle",
    "forest",
    "glacier",
    "harbour",
    "island",
    "jungle",
    "kettle",
    "lantern",
    "meadow",
    "nickel",
    "orchard",
    "pepper",
    "quartz",
    "river",
    "saddle",
    "tiger",
    "umbrella",
    "violet",
    "walnut",
    "xenon",
    "yellow",
    "zebra",
]


def tokenizer():
    letters = string.ascii_lowercase + string.digits
    pieces = [*letters, *(f"##{letter}" for letter in letters), *string.punctuation]
    vocabulary = [*SPECIAL, "[unused0]", "[unused1]", *pieces, *WORDS]
    inner = Tokenizer(models.WordPiece({t: i for i, t in enumerate(vocabulary)}, unk_token="[UNK]"))
    inner.normalizer = normalizers.BertNormalizer()
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return _with_special_tokens(inner)


def byte_tokenizer():
    """Byte-level BPE, as ModernBERT's is: even white space has tokens, and nothing is unknown."""
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges=[]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return _with_special_tokens(inner)


def unigram_tokenizer():
    """SentencePiece, as XLM-R's is: its control tokens are ordinary pieces too."""
    control = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
    characters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = ["▁", *characters, *(f"▁{word}" for word in WORDS)]
    scored = [(token, 0.0) for token in control.values()] + [(piece, -5.0) for piece in pieces]
    inner = Tokenizer(models.Unigram(scored, unk_id=3))
    inner.normalizer = normalizers.Lowercase()
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    inner.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    return PreTrainedTokenizerFast(tokenizer_object=inner, **control)


def _with_special_tokens(inner):
    inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, **dict(zip(names, SPECIAL, strict=True)))


def backbone(vocabulary, *, modern=False, roberta=False, hidden=HIDDEN, seed=0):
    torch.manual_seed(seed)
    shape = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": 96,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
    }
    if modern:
        ids = {"pad_token_id": 0, "cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3}
        config = ModernBertConfig(
            num_hidden_layers=4, local_attention=16, eos_token_id=3, **shape, **ids
        )
        model = ModernBertModel(config)
    elif roberta:
        model = XLMRobertaModel(XLMRobertaConfig(num_hidden_layers=2, **shape))
    else:
        model = BertModel(BertConfig(num_hidden_layers=2, **shape))
    with torch.no_grad():
        for module in model.modules():  # Large enough for every layer to change the result.
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, 0.08 * (HIDDEN / hidden) ** 0.5)
        model.get_input_embeddings().weight.normal_(0, 0.2)
    return model


def stanford(folder, dimension=128, seed=0):
    words = tokenizer()
    model = backbone(len(words), seed=seed)
    model.config.architectures = ["HF_ColBERT"]
    model.config.save_pretrained(folder)
    words.save_pretrained(folder)
    weights = {f"bert.{name}": value for name, value in model.state_dict().items()}
    weights["linear.weight"] = torch.randn(dimension, HIDDEN)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "artifact.metadata").write_text(json.dumps({"query_maxlen": 16, "doc_maxlen": 180}))
    return folder


def pylate(folder, dimension=96, *, modern=False, expansion=True, words=None):
    words = words or tokenizer()
    words.add_tokens(["[Q] ", "[D] "])
    backbone(len(words), modern=modern).save_pretrained(folder)
    words.save_pretrained(folder)
    (folder / "1_Dense").mkdir()
    save_file(
        {"linear.weight": torch.randn(dimension, HIDDEN)}, folder / "1_Dense/model.safetensors"
    )
    files = {
        "modules.json": [
            {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
            {"idx": 1, "name": "1", "path": "1_Dense", "type": "pylate.models.Dense.Dense"},
        ],
        "1_Dense/config.json": {
            "in_features": HIDDEN,
            "out_features": dimension,
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
        "config_sentence_transformers.json": {
            "model_type": "ColBERT",
            "query_prefix": "[Q] ",
            "document_prefix": "[D] ",
            "query_length": 16,
            "document_length": 180,
            "do_query_expansion": expansion,
            "attend_to_expansion_tokens": False,
            "skiplist_words": list(string.punctuation),
        },
    }
    return write_json(folder, files)


def embedding(folder, *, hidden=HIDDEN, roberta=False, prompts=None, longest=128, words=None):
    """A sentence-transformers model that pools its tokens into one vector."""
    words = words or (unigram_tokenizer() if roberta else tokenizer())
    backbone(len(words), roberta=roberta, hidden=hidden).save_pretrained(folder)
    words.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    library = "sentence_transformers.models"
    files = {
        "modules.json": [
            {"idx": 0, "name": "0", "path": "", "type": f"{library}.Transformer"},
            {"idx": 1, "name": "1", "path": "1_Pooling", "type": f"{library}.Pooling"},
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": hidden,
            "pooling_mode_mean_tokens": True,
        },
        "sentence_bert_config.json": {"max_seq_length": longest},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
    }
    return write_json(folder, files)


def write_json(folder, files):
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def native(folder, dimension=64):
    MultiVectorEncoder(str(stanford(folder / "source", dimension))).save(str(folder / "saved"))
    return folder / "saved"


def plain_encoder(folder):
    """A language model that was never trained for retrieval."""
    words = tokenizer()
    backbone(len(words)).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
