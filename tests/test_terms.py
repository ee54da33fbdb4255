"""The terms that BM25 counts in a passage, and those that it looks for in a query."""

import random

import pytest

from colplug.text.stemming import stem
from colplug.text.terms import passage_words, plain_form, query_words, terms_of
from colplug.utils.parallel import spread


def terms(text):
    return list(terms_of(plain_form(text)))


def asked(query):
    return [query[word.start : word.end] for word in query_words(query)]


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("certi\ufb01cates", "certificate"),
        ("\uff49\uff4e\uff56\uff4f\uff49\uff43\uff45", "INVOICE"),
        ("jalapen\u0303o", "jalapeno"),
        ("résumé", "resume"),
        ("Straße", "strasse"),
        ("Łódź", "lodz"),
        ("İstanbul", "istanbul"),
        ("Việt", "viet"),
        ("reim\u00adburse\u00adment", "reimbursement"),
        ("reim-\nbursement", "reimbursement"),
        ("frost-\nproof", "frostproof"),
        ("manufacturer\u2019s", "manufacturers"),
        ("NASA's", "nasa"),
        ("12,500", "12500"),
        ("12'500", "12500"),
        ("12\u202f500", "12,500"),
        ("1,25,000", "125000"),
        ("$1,250,000.50", "1250000.50"),
        ("\u0664\u0662", "42"),
        ("E\u20114012", "e4012"),
        ("pool_idle_timeout", "poolIdleTimeout"),
        ("e-mails", "email"),
        ("U.S.A.", "USA"),
        ("книгами", "Книга"),
        ("ёлки", "елка"),
        ("ΛΌΓΟΣ", "λογος"),
        ("كِتَاب", "الكتاب"),
        ("भाषाओं", "भाषा"),
    ],
)
def test_two_spellings_have_one_term_for_the_whole(written, typed):
    assert terms(written)[0] == terms(typed)[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.5", "15"),
        ("3.11", "31.1"),
        ("10\u00b2", "102"),
        ("17,4402", "174402"),
        ("C++", "C#"),
        ("C#", "C"),
        ("CD4+", "CD4"),
        (".NET", "net"),
        ("कुल", "कल"),
        ("йод", "иод"),
        ("ガ", "カ"),
    ],
)
def test_different_words_stay_apart(first, second):
    assert terms(first)[0] != terms(second)[0]


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("pool_idle_timeout", "timeout"),
        ("shop.errors.QuotaExceeded", "QuotaExceeded"),
        ("shop.errors.QuotaExceeded", "quota"),
        ("_warranty_", "warranty"),
        ("**bold**,`code`", "code"),
        ("17,4402,9931,shipped", "4402"),
        ("17,402,931,shipped", "402"),
        ("12.500", "12500"),
        ("fetchInvoiceTotal", "invoice"),
        ("HTTPServer", "server"),
        ("23505unique_violation", "23505"),
        ("https://example.com/tickets/OPS-4471.json", "OPS-4471"),
        ("v1.2.3-beta", "1.2.3"),
        ("std::vector<int>", "vector"),
        ("C++17", "C++"),
        ("C/C++", "C++"),
        ("frost-\nproof", "frost"),
        ("frost-\nproof", "frost-proof"),
        ("OPS-4471_final.pdf", "OPS-4471"),
        ("shipped\U0001f680\u2764\ufe0f", "\u2764"),
        ("l'homme", "homme"),
        ("Acme\u2122", "acme"),
        ("환불은", "환불"),
        ("申请退款需要七天", "退款"),
        ("小猫喜欢吃鱼", "猫"),
        ("新しいiPhoneケース", "iphone"),
        ("新しいiPhoneケース", "ｹｰｽ"),
        ("ขอคืนเงินได้", "คืนเงิน"),
    ],
)
def test_parts_are_found(text, part):
    assert terms(part)
    assert set(terms(part)) <= set(terms(text))


def test_scripts_without_spaces_give_characters_and_pairs():
    assert terms("退款。猫") == ["退", "退款", "款", "猫"]
    assert terms("คืน") == ["คื", "คืน", "น"]


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("How do I reset the router?", ["reset", "router"]),
        ("What's wrong if it doesn't or can't boot", ["wrong", "boot"]),
        ("the IT policy of the WHO", ["IT", "policy", "WHO"]),
        ("A lack of vitamin A", ["lack", "vitamin", "A"]),
        ("to be or the", ["to", "be", "or", "the"]),
        ("care of a mine in the era of TODO", ["care", "mine", "era", "TODO"]),
        ("the e\ufb04uent reim-\nbursement", ["e\ufb04uent", "reim-\nbursement"]),
        ("?! \u200b", []),
    ],
)
def test_a_query_drops_only_stop_words(query, kept):
    assert asked(query) == kept


def test_any_text_has_the_same_terms_whole_or_cut_at_spaces():
    rng = random.Random(0)
    alphabet = [*"aBsT19 .,'-_+#/:@&(\n\u0301\u00ad退ค", "\u0e37", "é", "Я"]
    for _ in range(2_000):
        text = "".join(rng.choices(alphabet, k=10))
        whole = terms(text)
        assert "" not in whole
        assert whole == [term for piece in plain_form(text).split() for term in terms_of(piece)]
        words = passage_words(text)
        assert whole == [term.text for word in words for term in word.terms]
        wanted = set(whole[::3])
        all_matching, found = (
            [word for word in some if wanted & {term.text for term in word.terms}]
            for some in (words, passage_words(text, wanted))
        )
        assert found == all_matching


def test_threads_share_the_stemmers():
    words = [f"{root}{i}{end}" for i in "bcdfg" for root, end in [("walk", "ing"), ("книг", "ами")]]
    expected = list(map(stem, words)) * 500
    assert spread(lambda _: list(map(stem, words * 500)), range(4), 4) == [expected] * 4
