import contextlib
import pickle
import shutil
import string
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import MultiVectorEncoder

from colplug import Collection, Encoder, maxsim
from colplug.encoding import gate, runtime, torch_network
from colplug.encoding.background_texts import BACKGROUND_TEXTS
from colplug.encoding.calibration_texts import CHECK_PASSAGES
from colplug.encoding.checkpoint import locate
from colplug.encoding.int8 import network as int8_network
from colplug.encoding.int8.network import Int8Network
from colplug.encoding.reference import ReferenceModel
from colplug.encoding.text_model import TextModel
from colplug.encoding.torch_network import TorchNetwork
from colplug.simd import team
from tests import checkpoints

TEXTS = ["apple banana, cherry!", "the tiger crossed a river", " ".join(checkpoints.WORDS * 3)]
LAYOUTS = {
    "stanford": (checkpoints.stanford, {"dimension": 128}),
    "native": (checkpoints.native, {"dimension": 64}),
    "pylate": (checkpoints.pylate, {"dimension": 96}),
    "modernbert": (checkpoints.pylate, {"dimension": 48, "modern": True, "expansion": False}),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request, tmp_path_factory):
    build, options = LAYOUTS[request.param]
    return build(tmp_path_factory.mktemp(request.param), **options), options["dimension"]


def cosine(a, b):
    return float(np.mean((np.concatenate(a) * np.concatenate(b)).sum(1)))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_colbert_gives_the_published_scores():
    """The values are from the test suite of sentence-transformers."""
    encoder = Encoder(precision="float32")
    [query] = encoder.encode_queries(["Which planet is known as the Red Planet?"])
    passages = encoder.encode_documents(
        [
            "Venus is often called Earth's twin because of its similar size and proximity.",
            "Mars, known for its reddish appearance, is often referred to as the Red Planet.",
            "Jupiter, the largest planet in our solar system, has a prominent red spot.",
            "Saturn, famous for its rings, is sometimes mistaken for the Red Planet.",
        ]
    )
    scores = [maxsim(query, passage) for passage in passages]
    assert scores == pytest.approx([12.79703, 27.19449, 23.8495, 24.56564], abs=0.01)


def test_the_default_precision_is_faithful_on_colbert(colbert):
    texts = ["Is the bridge still closed?", "Work on the old stone bridge ends in May. " * 12]
    exact = Encoder(precision="float32")
    if colbert.device == "cpu":
        assert colbert.precision == "int8"
    assert cosine(colbert.encode_queries(texts), exact.encode_queries(texts)) > 0.996
    assert cosine(colbert.encode_documents(texts), exact.encode_documents(texts)) > 0.996


def test_meaning_outranks_a_distractor():
    kb = Collection()
    kb.add(["delivery takes three days by courier", "returns within thirty days if broken"])
    first, second = kb.search("refund window damaged")
    assert first.text.startswith("returns")
    assert first.score > 1.5 * second.score


def test_each_layout_gives_the_vectors_of_sentence_transformers(layout):
    folder, dimension = layout
    ours, theirs = Encoder(folder, precision="float32"), MultiVectorEncoder(str(folder))
    pairs = [
        *zip(ours.encode_documents(TEXTS), theirs.encode_document(TEXTS), strict=True),
        *zip(ours.encode_queries(TEXTS[:1]), theirs.encode_query(TEXTS[:1]), strict=True),
    ]
    for mine, expected in pairs:
        assert mine.shape[1] == dimension
        np.testing.assert_allclose(mine, np.asarray(expected), atol=1e-4)


def test_each_layout_searches(layout):
    kb = Collection(model=layout[0])
    kb.add(["apple banana cherry", "tiger river saddle", "violet walnut xenon"], ids=list("abc"))
    assert [hits[0].id for hits in kb.search_many(["river tiger", "walnut"])] == ["b", "c"]


@pytest.fixture
def always_faster(monkeypatch, tmp_path):
    """A fresh cache, and a verdict that rests on faithfulness alone."""
    monkeypatch.setattr(gate, "is_quicker", lambda *_: True)
    monkeypatch.setenv("COLPLUG_CACHE", str(tmp_path / "cache"))
    runtime.forget_models()
    yield tmp_path / "cache"
    runtime.forget_models()


def test_int8_covers_each_layout_whatever_shares_a_batch(layout, always_faster):
    fast, exact = Encoder(layout[0], device="cpu"), Encoder(layout[0], precision="float32")
    assert fast.precision == "int8"
    together = fast.encode_documents(TEXTS)
    assert cosine(together, exact.encode_documents(TEXTS)) > 0.997
    assert cosine(fast.encode_queries(TEXTS), exact.encode_queries(TEXTS)) > 0.997
    for text, vectors in zip(TEXTS, together, strict=True):
        np.testing.assert_array_equal(fast.encode_documents([text])[0], vectors)


def test_int8_gives_the_same_vectors_on_any_number_of_threads(layout, always_faster, monkeypatch):
    alone = Encoder(layout[0], device="cpu", threads=1).encode_documents(TEXTS)
    monkeypatch.setattr(int8_network, "_MEMBER_PRODUCTS", 1)
    monkeypatch.setattr(team, "_TIME_ALONE", 0)
    for module in (int8_network, team):
        monkeypatch.setattr(module, "cores", lambda: 3)
    helped = Encoder(layout[0], device="cpu")
    for text, vectors in list(zip(TEXTS, alone, strict=True)) * 10:
        np.testing.assert_array_equal(helped.encode_documents([text])[0], vectors)


def test_an_unfaithful_fast_path_is_not_used(tiny_model, always_faster, monkeypatch):
    run = Int8Network.run
    monkeypatch.setattr(Int8Network, "run", lambda *given: [v + v.std() for v in run(*given)])
    assert Encoder(tiny_model, device="cpu").precision == "float32"


def test_a_slow_fast_path_is_not_used():
    assert gate.is_quicker(1.0, 2.0, "int8")
    assert not gate.is_quicker(2.0, 1.0, "int8")


def test_a_lost_race_is_run_again_and_a_won_race_is_not(tiny_model, always_faster, monkeypatch):
    chosen = []
    for is_quicker in (False, False, True, False):
        monkeypatch.setattr(gate, "is_quicker", lambda *_, verdict=is_quicker: verdict)
        runtime.forget_models()
        chosen.append(Encoder(tiny_model, device="cpu").precision)
    assert chosen == ["float32", "float32", "int8", "int8"]


def test_the_gate_sees_error_that_a_narrow_cone_hides():
    rng = np.random.default_rng(0)
    exact = unit(1 + 0.15 * rng.standard_normal((200, 128)))
    rough = unit(exact + 0.005 * rng.standard_normal(exact.shape))
    assert cosine([rough], [exact]) > 0.998
    assert not gate.is_faithful({"passages": rough}, {"passages": exact}, "int8")
    assert gate.is_faithful({"passages": exact}, {"passages": exact}, "int8")


@pytest.mark.parametrize("spoilt", ["long text", "other languages"])
def test_a_fast_path_that_fails_on_some_text_is_not_used(
    tmp_path, always_faster, monkeypatch, spoilt
):
    folder = checkpoints.embedding(
        tmp_path / "model", longest=512, words=checkpoints.byte_tokenizer()
    )
    assert Encoder(folder, device="cpu").precision == "int8"
    [chinese] = Encoder(folder).document_windows("图")
    longest_passage = max(map(len, CHECK_PASSAGES)) + 2
    run = Int8Network.run

    def is_spoilt(window):
        if spoilt == "long text":
            return len(window.ids) > longest_passage
        return chinese.ids[1] in window.ids

    def spoil(network, windows):
        outputs = zip(run(network, windows), windows, strict=True)
        return [v + v.std() if is_spoilt(window) else v for v, window in outputs]

    monkeypatch.setattr(Int8Network, "run", spoil)
    shutil.rmtree(always_faster)
    runtime.forget_models()
    assert Encoder(folder, device="cpu").precision == "float32"


def test_int8_covers_xlm_roberta(tmp_path, always_faster):
    folder = checkpoints.embedding(tmp_path / "model", roberta=True, longest=512)
    texts = [*TEXTS, " ".join(checkpoints.WORDS * 39)]  # This reaches the last positions.
    fast = Encoder(folder, device="cpu")
    assert fast.precision == "int8"
    exact = Encoder(folder, precision="float32")
    assert cosine(fast.encode_documents(texts), exact.encode_documents(texts)) > 0.999


def test_the_background_is_encoded_once_on_a_machine(tiny_model, always_faster, monkeypatch):
    encoder = Encoder(tiny_model, device="cpu")
    expected = encoder.encode_documents(BACKGROUND_TEXTS)
    assert len(encoder.background()) == 32
    runtime.forget_models()
    monkeypatch.setattr(Int8Network, "run", None)
    later = Encoder(tiny_model, device="cpu", window=16)
    for vectors, wanted in zip(later.background(), expected, strict=True):
        np.testing.assert_array_equal(vectors, wanted)


@pytest.mark.parametrize("is_serial", [True, False])
def test_threads_take_turns_only_on_a_serial_device(tiny_model, monkeypatch, is_serial):
    assert "mps" in torch_network.SERIAL_DEVICES
    monkeypatch.setattr(torch_network, "SERIAL_DEVICES", {"cpu"} if is_serial else set())
    encoder = Encoder(tiny_model, device="cpu", precision="float32")
    encoder.encode_documents(["apple"])
    both_inside = threading.Barrier(2, timeout=0.5 if is_serial else 60)
    project = ReferenceModel.project

    def meet(model, states):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait()
        return project(model, states)

    monkeypatch.setattr(ReferenceModel, "project", meet)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(encoder.encode_documents, [["apple"], ["tiger"]]))
    assert both_inside.broken == is_serial


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-99] + b"x" * 99],
)
def test_a_damaged_prepared_model_is_made_again(tiny_model, always_faster, damage):
    before = Encoder(tiny_model, device="cpu").encode_documents(TEXTS)
    [file] = always_faster.glob("int8-*.arrays")
    size = file.stat().st_size
    damaged = damage(file.read_bytes())
    file.unlink()  # The loaded model has mapped it.
    file.write_bytes(damaged)
    runtime.forget_models()
    assert cosine(Encoder(tiny_model, device="cpu").encode_documents(TEXTS), before) > 0.9999
    assert file.stat().st_size == size


PREPARE = """
import logging, sys
from colplug import Encoder
logging.basicConfig(stream=sys.stdout)
logging.getLogger("colplug").setLevel("INFO")
print("rows", len(Encoder(sys.argv[1], device="cpu").encode_documents(["apple"])[0]))
"""


def test_two_processes_prepare_a_model_once(tiny_model, always_faster):
    command = [sys.executable, "-c", PREPARE, str(tiny_model)]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(child.communicate()[0] for child in children)
    assert output.count("rows 4") == 2
    assert output.count("Preparing the model") == 1


def test_half_precision_is_used_only_where_faithful(tiny_model, always_faster, monkeypatch):
    checkpoint = locate(str(tiny_model), None, False)
    assert runtime.Loader(checkpoint, "cpu").float16_or_float32().precision == "float16"
    run = TorchNetwork.run

    def overflow(network, windows):
        return [
            v * (np.nan if network.precision == "float16" else 1) for v in run(network, windows)
        ]

    monkeypatch.setattr(TorchNetwork, "run", overflow)
    assert runtime.Loader(checkpoint, "cpu").float16_or_float32().precision == "float32"


def test_batches_shrink_when_memory_runs_out(tiny_model, always_faster, monkeypatch):
    encoder, forward = Encoder(tiny_model, precision="float32"), TorchNetwork.forward
    expected = encoder.encode_documents(TEXTS * 4)

    def small(network, windows):
        if len(windows) > 2:
            raise RuntimeError("CUDA out of memory.")
        return forward(network, windows)

    monkeypatch.setattr(TorchNetwork, "forward", small)
    assert cosine(encoder.encode_documents(TEXTS * 4), expected) > 0.9999


def test_a_table_is_searched_under_another_precision(tiny_model, always_faster, tmp_path):
    Collection(tmp_path, model=Encoder(tiny_model, device="cpu")).add(TEXTS[:2])
    exact = Collection(tmp_path, model=Encoder(tiny_model, precision="float32"))
    [fast_hit], [exact_hit] = (kb.search("tiger", 1) for kb in (Collection(tmp_path), exact))
    assert fast_hit.text == exact_hit.text == TEXTS[1]
    assert fast_hit.score == pytest.approx(exact_hit.score, abs=0.01)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*checkpoints.WORDS, ",", "."]), min_size=1, max_size=150),
    st.integers(16, 40),
    st.integers(0, 30),
)
def test_windows_keep_each_word_once(tiny_model, words, window, overlap):
    text, encoder = " ".join(words), Encoder(tiny_model, window=window, overlap=overlap)
    spans = encoder.document_spans(text)
    assert len(spans) == len(encoder.encode_documents([text])[0])
    kept = [text[start:end] for start, end in spans if end]
    assert kept == [word for word in words if word not in string.punctuation]


def test_the_end_of_a_long_passage_and_of_a_long_query_count(colbert):
    filler = "The committee met again and noted the minutes. " * 90
    kb = Collection(model=colbert)
    kb.add([filler + "Zebras sleep standing up.", filler + "Copper conducts heat."], ids=["z", "c"])
    assert kb.count() == 2
    assert kb.search("how do zebras sleep")[0].id == "z"
    assert kb.search(filler[:400] + "does copper conduct heat")[0].id == "c"


def test_control_tokens_in_text_stay_text(layout):
    encoder = Encoder(layout[0], precision="float32")
    text = "apple [SEP] [MASK] [Q] [D] [unused0] banana"
    np.testing.assert_array_equal(*encoder.encode_documents([text, text.replace("[", "[ ")]))


def test_text_without_words_has_no_vectors(tiny_model):
    assert [len(v) for v in Encoder(tiny_model).encode_documents(["", " \n", "?!."])] == [0, 0, 0]


def test_blank_text_has_no_vectors_under_byte_level_bpe(tmp_path):
    folder = checkpoints.pylate(tmp_path, expansion=False, words=checkpoints.byte_tokenizer())
    encoder = Encoder(folder, precision="float32")
    blanks = ["", " ", "\n\n\t ", "\u3000\u200b", "\u2028", " ?! "]
    assert [len(v) for v in encoder.encode_documents(blanks)] == [0] * len(blanks)
    assert [len(v) for v in encoder.encode_queries(blanks)] == [0] * len(blanks)
    assert [len(v) for v in encoder.encode_documents(["a", "猫"])] == [4, 6]


def test_control_tokens_stay_text_under_sentencepiece(tmp_path):
    encoder = Encoder(checkpoints.embedding(tmp_path, roberta=True), precision="float32")
    [window] = encoder.document_windows("apple <s>banana</s> <pad> <unk>")
    assert window.ids[1:-1].min() > 3
    assert [len(v) for v in encoder.encode_documents(["猫", "猫 apple"])] == [0, 4]


def test_unknown_tokens_get_no_vectors(tiny_model):
    encoder = Encoder(tiny_model)
    text = "apple 猫 🙂 tiger"
    for encode, spans in [
        (encoder.encode_documents, encoder.document_spans),
        (encoder.encode_queries, encoder.query_spans),
    ]:
        assert [text[start:end] for start, end in spans(text) if end] == ["apple", "tiger"]
        assert [len(v) for v in encode([text, "退款？", "🙂"])] == [len(spans(text)), 0, 0]


def test_the_model_reads_the_plain_form_and_spans_point_into_the_given_text(tiny_model):
    encoder = Encoder(tiny_model)
    words = ["ａｐｐｌｅ", "ba\u00adnana", "umb-\nrella", "ﬁ", "tiger"]
    given, plain = " ".join(words), "apple banana umbrella fi tiger"
    np.testing.assert_allclose(*encoder.encode_documents([given, plain]), atol=1e-5)
    np.testing.assert_allclose(*encoder.encode_queries([given, plain]), atol=1e-5)
    found = [given[start:end] for start, end in encoder.document_spans(given) if end]
    assert found == [*words[:3], "ﬁ", "ﬁ", "tiger"]  # The ligature is spelt as two letters.


@pytest.mark.parametrize(
    ("text", "share"),
    [
        ("Where is the café, Herr Müller?", 0),
        ("12,500 - 3", 0),
        ("退款需要七天", 1),  # Some of these are in the vocabulary.
        ("Поезд отправляется", 1),  # All of these are, one by one.
        ("환불은 가능합니다", 1),
        ("wifi 密码忘记", 0.5),
    ],
)
def test_the_share_of_letters_that_colbert_cannot_read(colbert, text, share):
    assert colbert.unknown_share(text) == share


def test_a_repeated_query_is_encoded_once(tiny_model, monkeypatch):
    encoder, batches = Encoder(tiny_model), []
    encode = TextModel.encode

    def record(model, texts, *arguments):
        batches.append(texts)
        return encode(model, texts, *arguments)

    monkeypatch.setattr(TextModel, "encode", record)
    first = encoder.encode_queries(["apple", "tiger", "apple"])
    first[0][:] = 0
    assert encoder.encode_queries(["apple", "river"])[0].any()
    assert batches == [["apple", "tiger"], ["river"]]


def test_threads_share_an_encoder(tiny_model):
    encoder = Encoder(tiny_model)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda word: encoder.encode_documents([word])[0], checkpoints.WORDS))
    assert cosine(found, encoder.encode_documents(checkpoints.WORDS)) > 0.9999


def test_a_query_does_not_wait_for_a_bulk_add(kb, monkeypatch):
    kb.add(["apple"])
    inside, answered = threading.Event(), threading.Event()
    kb.encoder.background()
    network_class = Int8Network if kb.encoder.precision == "int8" else TorchNetwork
    forward = network_class.forward

    def stall(network, windows, *others):
        if max(len(window.ids) for window in windows) > 50:
            inside.set()
            assert answered.wait(60)
        return forward(network, windows, *others)

    monkeypatch.setattr(network_class, "forward", stall)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(kb.add, [f"{TEXTS[2]} {i}" for i in range(40)])
        assert inside.wait(60)
        assert [hit.text for hit in kb.search("apple pepper")] == ["apple"]
        answered.set()
        assert len(adding.result()) == 40


FORK_WHILE_LOADING = """
import os, signal, sys, threading, time
from colplug import Encoder
from colplug.encoding import runtime

inside, original = threading.Event(), runtime.Loader
def slow_loader(*arguments):
    inside.set()
    time.sleep(0.5)
    return original(*arguments)
runtime.Loader = slow_loader

encoder = Encoder(device="cpu")
threading.Thread(target=encoder.encode_queries, args=[["apple"]]).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(len(encoder.encode_queries(["tiger"])[0]))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It needs fork.")
def test_a_child_forked_while_the_model_loads_can_encode():
    Encoder(device="cpu").encode_queries(["prepared"])
    output = subprocess.check_output([sys.executable, "-c", FORK_WHILE_LOADING], text=True)
    assert output.strip() == "32"


def test_a_pickled_encoder_carries_its_settings(tiny_model):
    encoder = Encoder(tiny_model, window=64)
    encoder.encode_queries(["apple"])
    assert pickle.loads(pickle.dumps(encoder)).settings == encoder.settings


def test_loading_is_quiet():
    code = "from colplug import Encoder; Encoder(precision='float32').encode_queries(['a'])"
    Encoder(precision="float32").encode_queries(["downloaded"])
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout + result.stderr == ""
