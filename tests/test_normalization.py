"""The plain form of a text, and the way back to the text as given."""

import random
import re
import unicodedata

import pytest

from colplug.text.normalization import normalize, normalize_with_offsets


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ("The e\ufb04uent", "The effluent"),
        ("\uff3a\uff38\uff14\uff11\uff10\u3000pump", "ZX410 pump"),
        ("CO\u2082 in 3 m\u00b2", "CO2 in 3 m2"),
        ("10\u00b2\u00b3 and 1\u00bd cups", "10^23 and 1 1/2 cups"),
        ("1\u202f250\u202f000\u00a0kg in 2019\u00a0500", "1,250,000 kg in 2019 500"),
        ("Acme\u2122 glue", "Acme\u2122 glue"),
        ("reim\u00adburse\u200bment\ufeff", "reimbursement"),
        ("\u201cIt\u2019s\u201d E\u20114012", '"It\'s" E-4012'),
        ("Jalapen\u0303o", "Jalape\u00f1o"),
        ("n\u200d\u0303", "\u00f1"),
        ("\u1112\u1161\u11ab", "\ud55c"),
        ("\uff76\uff9e\uff7d", "\u30ac\u30b9"),
        ("reim-\nbursement", "reimbursement"),
        ("reim\u2010 \r\n  bursement", "reimbursement"),
        ("reim\u00ad\nbursement", "reimbursement"),
        ("reim-\n\fburse\ufffement", "reimbursement"),
        ("Anglo-\nSaxon E-\n4012 10-\nyear", "Anglo-Saxon E-4012 10-year"),
        ("REIM-\nBURSEMENT", "REIMBURSEMENT"),
        ("certi-\n\ufb01cate", "certificate"),
    ],
)
def test_plain_forms(given, plain):
    assert normalize(given) == plain
    assert normalize(plain) == plain


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Plain, well-kept text.\nTwo lines.",
        "a list -\nof things",
        "a title\n-\nand a rule",
        "Größe, Привет, 退款, हिन्दी",
    ],
)
def test_plain_text_is_left_alone(text):
    assert normalize(text) is text


def test_spans_lead_back_to_the_text_as_given():
    words = ["e\ufb04uent", "reim-\n bur\u00adsement", "\uff3a\uff38", "cafe\u0301", "plain"]
    text = "\ufeff" + " ".join(words)
    plain = normalize_with_offsets(text)
    spans = plain.original_spans([found.span() for found in re.finditer(r"\S+", plain.text)])
    assert [text[start:end] for start, end in spans] == words
    assert plain.original_spans([(2, 3), (0, 0)]).tolist() == [[2, 3], [1, 1]]
    assert plain.original_spans([]).shape == (0, 2)


def test_random_text_agrees_with_nfkc_and_keeps_its_spans_in_order():
    rng = random.Random(0)
    alphabet = (
        "ae \u0301\u0323\u0308\u00e9\ufb01\uff21\u1112\u1161\u11ab\uff76\uff9e\u0995\u09c7\u09be"
    )
    for _ in range(500):
        text = "".join(rng.choices(alphabet, k=12))
        plain = normalize_with_offsets(text)
        assert plain.text == unicodedata.normalize("NFKC", text)
        starts, ends = plain.original_spans([(i, i + 1) for i in range(len(plain.text))]).T
        assert (starts[0], ends[-1]) == (0, len(text))
        assert sorted(starts) == list(starts)
        assert (starts < ends).all()


def test_a_long_run_of_marks_is_sorted_in_short_pieces():
    plain = normalize("q" + "\u0301\u0323" * 5_000)
    assert len(plain) == 10_001
    assert "\u0323" * 32 not in plain


def test_breaks_can_be_marked():
    plain = normalize_with_offsets("frost-\nproof \ufb01t\u00adting", mark_breaks=True)
    assert plain.text == "frost\u00adproof fitting"
