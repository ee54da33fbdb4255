import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from colplug.encoding.wordpiece import WordPiece

PIECES = ["a", "b", "ab", "abc", "A", "é", "e", "σ", "北", "#", ",", "##a", "##b", "##bc", "##e"]
PARTS = [*"abcABéeΣσ北京İ한#, \t\n\0\x7f\u0301\u0903\u200b\u00a0\ufffd😀", "ab" * 4, "[UNK]"]
TEXTS = st.lists(st.sampled_from(PARTS) | st.text(max_size=2), max_size=30).map("".join)


def bert(**normalizer):
    vocabulary = {piece: number for number, piece in enumerate(["[UNK]", *PIECES])}
    model = models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=9)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizer)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.encode_special_tokens = True
    return tokenizer


def agrees(ours, tokenizer, text):
    """Whether the kernel took the text on. If it did, it must give what the library does."""
    tokens = ours.tokenize(text)
    if tokens is None:
        return False
    theirs = tokenizer.encode(text, add_special_tokens=False)
    assert tokens[0].tolist() == theirs.ids
    assert list(map(tuple, tokens[1].tolist())) == theirs.offsets
    return True


@pytest.mark.parametrize(
    "normalizer", [{}, {"lowercase": False}, {"clean_text": False, "handle_chinese_chars": False}]
)
def test_tokens_and_offsets_are_the_librarys(normalizer):
    tokenizer = bert(**normalizer)
    ours = WordPiece.of(tokenizer)

    @given(TEXTS)
    @example("")
    @example("abababab ababababa ababababab abcb ##a")
    def check(text):
        assert agrees(ours, tokenizer, text) or not text.isascii()

    check()


def test_characters_of_every_script_are_read_as_the_library_reads_them():
    tokenizer = bert()
    ours = WordPiece.of(tokenizer)
    points = [*range(0x500), *range(0x500, 0xD800, 23), *range(0xE000, sys.maxunicode, 2_003)]
    taken = [agrees(ours, tokenizer, "{0}a{0}b {0}{0} a{0}".format(chr(point))) for point in points]
    assert sum(taken) > 0.8 * len(taken)


def test_an_added_token_and_other_tokenizers_are_left_to_the_library():
    tokenizer = bert()
    tokenizer.add_tokens(["[Q] "])
    ours = WordPiece.of(tokenizer)
    assert ours.tokenize("ab [q] ab") is None
    assert agrees(ours, tokenizer, "ab [ab]")
    assert WordPiece.of(Tokenizer(models.BPE())) is None
