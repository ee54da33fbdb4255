"""Tiny visual checkpoints with random weights, on each family's real model and processor classes.

Their chat templates are made up, so they test the plumbing and say nothing of quality.
"""

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH = 32
LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
SIGLIP = LAYERS | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8}
ENDS = {"bos_token_id": 1, "eos_token_id": 2}


def noise(seed, size=(96, 128)):
    """An image of coloured blocks that is like no other seed's."""
    blocks = np.random.default_rng(seed).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def _tokenizer(*controls, **named):
    plain = {name + "_token": f"<{name}>" for name in ("pad", "bos", "eos", "mask")}
    special = [*plain.values(), *controls, *named.values()]
    vocabulary = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges=[]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=8_192, extra_special_tokens=named, **plain
    )


def _template(query_start, page_start, image, filler):
    return (
        f"{{{{ '{query_start}' if task == 'query' else '{page_start}' }}}}"
        "{% for message in messages %}{% for part in message.content %}"
        f"{{{{ part.text if part.type == 'text' else '{image}' }}}}"
        "{% endfor %}{% endfor %}"
        f"{{% if task == 'query' %}}{filler * 10}{{% endif %}}"
    )


def _save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def _in_modules(folder, backbone, processor):
    """The layout of sentence-transformers: a backbone, and then a head of its own."""
    tokens = {"module_input_name": "token_embeddings"}
    modules = [
        Transformer(str(_save(folder / "backbone", backbone, processor))),
        Dense(WIDTH, 128, bias=False, activation_function=torch.nn.Identity(), **tokens),
        MultiVectorMask(),
        Normalize(**tokens),
    ]
    MultiVectorEncoder(modules=modules).save(str(folder / "modules"), create_model_card=False)
    return folder / "modules"


def colpali(folder):
    images = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = transformers.ColPaliProcessor(images, _tokenizer(image_token="<image>"))
    gemma = {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.PaliGemmaConfig(
        text_config=LAYERS | gemma | {"vocab_size": len(processor.tokenizer)},
        vision_config=SIGLIP | {"vision_use_head": False},
        projection_dim=WIDTH,
        hidden_size=WIDTH,
        image_token_index=processor.image_token_id,
    )
    model = transformers.ColPaliForRetrieval(transformers.ColPaliConfig(vlm_config=config))
    return _save(folder, model, processor)


def colqwen2(folder, most_tokens=16_384):
    names = ["image_pad", "video_pad", "vision_start", "vision_end", "im_start", "im_end"]
    words = _tokenizer(*(f"<|{name}|>" for name in [*names, "endoftext"]))
    words.padding_side = "left"
    pixels = {"shortest_edge": 4 * 28**2, "longest_edge": most_tokens * 28**2}
    images = transformers.Qwen2VLImageProcessorPil(size=pixels)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": len(words), "num_key_value_heads": 1, "rope_parameters": rope}
    config = transformers.Qwen2VLConfig(
        text_config=LAYERS | ENDS | text,
        vision_config={"depth": 1, "embed_dim": WIDTH, "hidden_size": WIDTH, "num_heads": 2},
        image_token_id=4,
        video_token_id=5,
        vision_start_token_id=6,
        vision_end_token_id=7,
    )
    model = transformers.ColQwen2ForRetrieval(transformers.ColQwen2Config(vlm_config=config))
    return _save(folder, model, transformers.ColQwen2Processor(images, words))


def colmodernvbert(folder, *, native=False):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    words = _tokenizer(*marks, *tiles)
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 32}
    )
    template = _template("", "User:", "<image>", "<end_of_utterance>")
    processor = transformers.Idefics3Processor(
        images, words, image_seq_len=4, chat_template=template
    )
    ids = ENDS | {"pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2}
    config = transformers.ModernVBertConfig(
        text_config=LAYERS | ids | {"model_type": "modernbert", "vocab_size": len(words)},
        vision_config=SIGLIP,
        pixel_shuffle_factor=2,
        image_token_id=processor.image_token_id,
    )
    if native:
        wrapped = transformers.ColModernVBertConfig(vlm_config=config)
        return _save(folder, transformers.ColModernVBertForRetrieval(wrapped), processor)
    return _in_modules(folder, transformers.ModernVBertModel(config), processor)


def neomme(folder, *, native=False, longest_side=1_024):
    words = _tokenizer(
        query_token="<query>", document_token="<doc>", image_token="<img>", row_token="<row>"
    )
    processor = transformers.NeoMMEProcessor(
        transformers.NeoMMEImageProcessor(max_side=longest_side),
        words,
        chat_template=_template("<query>", "<doc>", "<img>", "<mask>"),
    )
    config = transformers.NeoMMEConfig(
        **LAYERS, vocab_size=len(words), embedding_rank=16, num_key_value_heads=1, head_dim=16
    )
    model = transformers.NeoMMEForRetrieval(config)
    for weight in model.parameters():  # Some start at zero, which would keep tokens from mixing.
        if weight.ndim == 2 and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    if native:
        return _save(folder, model, processor)
    return _in_modules(folder, model.model, processor)


def build(family, folder, **options):
    torch.manual_seed(0)
    return family(folder, **options)


FAMILIES = [colpali, colqwen2, colmodernvbert, neomme]
