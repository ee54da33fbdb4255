"""Which models load and which are refused, and what a table records about its model."""

import json
import logging
import os
import shutil
import subprocess
import sys

import lancedb
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from sentence_transformers import MultiVectorEncoder, SentenceTransformer

from colplug import Collection, Encoder, maxsim
from colplug.encoding.checkpoint import DEFAULT_MODEL, locate
from colplug.errors import IncompatibleTableError, ModelError
from tests import checkpoints, hub

TEXTS = ["apple banana, cherry!", "the tiger crossed a river"]
E5 = "intfloat/e5-small-v2"


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return checkpoints.embedding(tmp_path_factory.mktemp("wide"), hidden=256)


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    return checkpoints.embedding(tmp_path_factory.mktemp("narrow"), longest=24)


def token_vectors(model, text):
    return model.encode([text], output_value="token_embeddings")[0].numpy()


def lengths(vectors):
    return np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("roberta", [False, True])
@pytest.mark.parametrize("prompts_in", ["config", "card"])
def test_an_embedding_model_gives_its_own_token_vectors(tmp_path, roberta, prompts_in):
    prompts = {"query": "query: ", "passage": "passage: "} if prompts_in == "config" else None
    folder = checkpoints.embedding(tmp_path, roberta=roberta, prompts=prompts)
    if prompts_in == "card":
        (folder / "README.md").write_text('Begin each text with "query: " or "passage: ".')
    ours, theirs = Encoder(folder, precision="float32"), SentenceTransformer(str(folder))
    for text in TEXTS:
        passage = token_vectors(theirs, f"passage: {text}")
        query = token_vectors(theirs, f"query: {text}")
        [our_passage], [our_query] = ours.encode_documents([text]), ours.encode_queries([text])
        np.testing.assert_allclose(our_passage, passage / lengths(passage), atol=1e-4)
        np.testing.assert_allclose(our_query, query / lengths(query).mean(), atol=1e-4)


@pytest.mark.parametrize(("model", "prompt"), [("fast", ""), ("multilingual", ""), (E5, "query: ")])
def test_published_embedding_models_run_on_int8_with_weighted_queries(model, prompt):
    encoder = Encoder(model, device="cpu")
    question = "Which planet is known as the Red Planet?"
    [query] = encoder.encode_queries([question])
    assert encoder.precision == "int8"
    expected = token_vectors(
        SentenceTransformer(encoder.settings.model, device="cpu"), prompt + question
    )
    np.testing.assert_allclose(
        lengths(query), lengths(expected) / lengths(expected).mean(), atol=0.05
    )
    assert np.ptp(lengths(query)) > 0.2
    assert (
        (query * expected).sum(1, keepdims=True) / lengths(query) / lengths(expected)
    ).min() > 0.99

    mars, venus = encoder.encode_documents(
        ["Mars is often referred to as the Red Planet.", "Venus is often called Earth's twin."]
    )
    assert maxsim(query, venus) < maxsim(query, mars) <= len(query)


def test_the_multilingual_model_reads_what_colbert_cannot():
    encoder = Encoder("multilingual")
    assert encoder.unknown_share("退款需要七天 Поезд 환불은 สวัสดี مرحبا こんにちは") == 0
    [query] = encoder.encode_queries(["How long does a refund take?"])
    passages = encoder.encode_documents(["猫喜欢吃鱼", "退款需要七天", "密码忘记请找回"])
    assert np.argmax([maxsim(query, passage) for passage in passages]) == 1


def test_windows_are_no_longer_than_the_model_was_trained_for(narrow_model):
    encoder = Encoder(narrow_model)
    text = " ".join(checkpoints.WORDS * 3)
    assert 20 < max(len(window.ids) for window in encoder.document_windows(text)) <= 24
    assert [text[a:b] for a, b in encoder.document_spans(text) if b] == checkpoints.WORDS * 3


def test_a_table_records_the_real_name_of_an_alias(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Collection("fast", model="fast").add(["A folder of that name is no model."])
    settings = Collection("fast", model="fast").settings
    assert settings.model == "sentence-transformers/all-MiniLM-L6-v2"
    assert (settings.storage, settings.dimension, settings.format) == ("int1", 384, 2)


@pytest.mark.parametrize(
    ("model", "named", "first", "storage", "table_format"),
    [
        ("wide_model", None, "text", "int1", 2),
        ("wide_model", "int4", "text", "int4", 2),
        ("wide_model", None, "vectors", "int4", 1),
        ("narrow_model", None, "text", "int4", 2),
        ("tiny_model", None, "text", "int4", 1),
        ("tiny_model", "int1", "text", "int1", 2),
    ],
)
def test_the_first_write_settles_storage_and_format(
    tmp_path, request, model, named, first, storage, table_format
):
    Collection(tmp_path, model=request.getfixturevalue(model), storage=named)
    kb = Collection(tmp_path)
    kb.add(TEXTS, vectors=kb.encoder.encode_documents(TEXTS) if first == "vectors" else None)
    settings = Collection(tmp_path).settings
    assert (settings.storage, settings.format) == (storage, table_format)

    kb.add(["violet walnut"])
    assert kb.settings.storage == storage
    assert kb.search("tiger river", mode="maxsim")[0].text == TEXTS[1]


def test_storage_that_a_later_handle_names_is_kept(tmp_path, wide_model):
    Collection(tmp_path, model=wide_model)
    Collection(tmp_path, storage="int4").add(TEXTS)
    assert Collection(tmp_path).settings.storage == "int4"


def test_a_model_that_cannot_serve_is_not_recorded(tmp_path):
    plain = checkpoints.plain_encoder(tmp_path / "plain")
    for name, model in [("a", plain), ("b", tmp_path / "typo"), ("c", "not a name")]:
        with pytest.raises(ModelError):
            Collection(tmp_path / "kb", name, model=model).add(["apple"])
        assert Collection(tmp_path / "kb", name).settings.model == DEFAULT_MODEL


def test_unreadable_text_is_reported_once(kb, caplog):
    with caplog.at_level(logging.WARNING, "colplug"):
        kb.add(["apple banana cherry delta eagle forest 猫"])
        assert not caplog.records
        kb.add(["退款需要七天时间请耐心等待", "密码忘记请找回"])
        kb.add(["图书馆周一闭馆其他时间开放"])
    [message] = caplog.messages
    assert 'model="multilingual"' in message


def forget_digest(folder):
    """Make a table's record what it was before tables held their model's digest."""
    table = lancedb.connect(folder).open_table("passages")
    record = json.loads(table.schema.field("text").metadata[b"colplug"])
    del record["model_digest"]
    table.update_field_metadata({"path": "text", "metadata": {"colplug": json.dumps(record)}})


@pytest.mark.parametrize("has_digest", [True, False])
@pytest.mark.parametrize("made_with", ["name", "folder"])
def test_a_model_is_known_by_its_contents(tmp_path, wide_model, made_with, has_digest):
    name = Encoder("fast").settings.model
    copy = shutil.copytree(locate(name, None, False).fetch(), tmp_path / "copy")
    first, second = (name, copy) if made_with == "name" else (copy, name)
    with Collection(tmp_path / "kb", model=first) as kb:
        kb.add(["Tigers swim well."])
    if not has_digest:
        forget_digest(tmp_path / "kb")

    with Collection(tmp_path / "kb", model=second) as kb:
        kb.add(["Copper conducts heat."])
        assert kb.search("big cats", mode="maxsim")[0].text == "Tigers swim well."
    with pytest.raises(IncompatibleTableError, match="made with model="):
        Collection(tmp_path / "kb", model=wide_model)


def test_a_copy_that_lacks_the_prompts_is_another_model(tmp_path):
    folder = checkpoints.embedding(tmp_path / "model")
    bare = shutil.copytree(folder, tmp_path / "bare")
    (folder / "README.md").write_text('Begin each text with "query: " or "passage: ".')
    Collection(tmp_path / "kb", model=folder).add(TEXTS)
    with pytest.raises(IncompatibleTableError, match="made with model="):
        Collection(tmp_path / "kb", model=bare)


def test_other_models_are_refused_with_suggestions(tmp_path):
    plain = checkpoints.plain_encoder(tmp_path / "plain")
    single = shutil.copytree(checkpoints.pylate(tmp_path / "pylate"), tmp_path / "single")
    (single / "config_sentence_transformers.json").write_text("{}")
    modules = (single / "modules.json").read_text()
    (single / "modules.json").write_text(modules.replace("pylate.", "sentence_transformers."))
    for folder in (plain, single):
        with pytest.raises(ModelError, match=r"not a late-interaction.*colbert-ir/colbertv2\.0"):
            Encoder(folder).encode_queries(["apple"])


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    file = checkpoints.stanford(tmp_path) / "model.safetensors"
    weights = {name: value for name, value in load_file(file).items() if "layer.1." not in name}
    save_file(weights, file, metadata={"format": "pt"})
    with pytest.raises(ModelError, match="lacks some of its weights"):
        Encoder(tmp_path).encode_queries(["apple"])


def test_a_checkpoint_with_code_needs_trust(tmp_path):
    folder = checkpoints.pylate(tmp_path)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "custom.Head"}]))
    with pytest.raises(ModelError, match="trust_remote_code"):
        Encoder(folder).encode_queries(["apple"])


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ModelError, match="no model folder"):
        Encoder(tmp_path / "absent").encode_queries(["apple"])


def test_a_model_whose_vectors_cannot_be_reproduced_is_refused(tmp_path):
    folder = checkpoints.native(tmp_path)
    [mask] = folder.glob("*MultiVectorMask/config.json")
    checkpoints.update_json(mask, keep_only_token_ids=[2, 3])
    with pytest.raises(ModelError, match="differ from those of sentence-transformers"):
        Encoder(folder).encode_queries(["apple"])


def with_chat_template(folder):
    words = checkpoints.byte_tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    words.chat_template = (
        "{% for message in messages %}"
        "<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
        "{% endfor %}"
    )
    output = {"method": "forward", "method_output_name": "last_hidden_state"}
    config = {
        "modality_config": {"text": output, "message": output | {"format": "flat"}},
        "module_output_name": "token_embeddings",
    }
    checkpoints.pylate(folder, expansion=False, words=words)
    # This tokenizer spells the template letter by letter, so a query needs more room.
    name = "config_sentence_transformers.json"
    longer = json.loads((folder / name).read_text()) | {"query_length": 64}
    return checkpoints.write_json(folder, {"sentence_bert_config.json": config, name: longer})


def test_a_chat_template_keeps_its_markers(tmp_path):
    folder = with_chat_template(tmp_path)
    ours, theirs = Encoder(folder, precision="float32"), MultiVectorEncoder(str(folder))
    start = theirs.tokenizer.convert_tokens_to_ids("<|start|>")
    [window] = ours.document_windows("apple <|start|>")
    assert window.ids[0] == start
    assert (window.ids == start).sum() == theirs.preprocess(["apple"], prompt="[D] ")[
        "input_ids"
    ].eq(start).sum()
    for mine, expected in zip(
        ours.encode_documents(TEXTS), theirs.encode_document(TEXTS), strict=True
    ):
        np.testing.assert_allclose(mine, np.asarray(expected), atol=1e-4)


NEGATING_MODEL = """
from transformers import BertModel

class Negating(BertModel):
    def forward(self, input_ids=None, attention_mask=None, **_):
        outputs = super().forward(input_ids=input_ids, attention_mask=attention_mask)
        outputs.last_hidden_state = -outputs.last_hidden_state
        return outputs
"""


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_model_that_maps_to_its_own_code_needs_trust(tmp_path, file):
    folder = checkpoints.stanford(tmp_path)
    checkpoints.update_json(folder / file, auto_map={"AutoModel": "modeling.Negating"})
    with pytest.raises(ModelError, match=r"trust_remote_code=True.*--trust-remote-code"):
        Encoder(folder).encode_queries(["apple"])


FROM_THE_HUB = """
import sys
import numpy as np
from colplug import Collection, Encoder
from colplug.errors import ModelError

trusted = Encoder("local/custom", trust_remote_code=True)
Collection(sys.argv[1], model=trusted).add(["apple"])
try:
    Collection(sys.argv[1]).add(["tiger"])
except ModelError as error:
    print(error)
Collection(sys.argv[1], "other", model="local/typo")
print(Collection(sys.argv[1], "other").settings.model)
chat = Encoder("local/chat", precision="float32")
np.savez(sys.argv[2], *trusted.encode_documents(["apple"]), *chat.encode_documents(["apple"]))
"""


def test_trusted_code_in_a_second_repository_and_a_chat_template_are_downloaded(tmp_path):
    owner = tmp_path / "hub" / "local"
    custom = checkpoints.embedding(owner / "custom")
    chat = with_chat_template(owner / "chat")
    [stock_vectors] = Encoder(custom, precision="float32").encode_documents(["apple"])
    [chat_vectors] = Encoder(chat, precision="float32").encode_documents(["apple"])
    (owner / "code").mkdir()
    (owner / "code" / "modeling.py").write_text(NEGATING_MODEL)
    auto_map = {"AutoModel": "local/code--modeling.Negating"}
    checkpoints.update_json(custom / "config.json", auto_map=auto_map)

    with hub.serve(tmp_path / "hub") as address:
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        environment |= {
            "HF_ENDPOINT": address,
            "HF_HUB_ETAG_TIMEOUT": str(10**10),  # More than a socket can wait.
            "HF_HOME": str(tmp_path / "home"),
            "COLPLUG_CACHE": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", FROM_THE_HUB, tmp_path / "kb", tmp_path / "vectors.npz"]
        output = subprocess.check_output(command, env=environment, text=True)

    refusal, recorded = output.splitlines()
    assert "local/custom runs code of its own" in refusal
    assert recorded == DEFAULT_MODEL
    with np.load(tmp_path / "vectors.npz") as found:
        np.testing.assert_allclose(found["arr_0"], -stock_vectors, atol=1e-5)
        np.testing.assert_allclose(found["arr_1"], chat_vectors, atol=1e-5)
