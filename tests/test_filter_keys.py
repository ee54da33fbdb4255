"""Dotted keys, and the filters that a model writes."""

import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pytest

from colplug import Collection, Passage
from colplug.errors import FilterError, ScopeError
from colplug.filters import (
    HIDDEN_KEYS,
    all_of,
    metadata_keys,
    parse_filter,
    parse_json_filter,
    parse_model_filter,
)
from colplug.storage.rows import Row
from tests.test_filters import KEYS, found, put, random_filter, random_metadata

NESTED = {
    "nested": {"owner": {"id": "ann", "since": dt.date(2024, 3, 1), "tags": ["x", "y"]}},
    "literal": {"owner.id": "ann"},
    "both": {"owner.id": "bob", "owner": {"id": "ann"}},
    "agreeing": {"owner.id": "bob", "owner": {"id": "bob"}},
    "listed": {"owner": [{"id": "ann"}, {"id": "cy"}]},
    "plain": {"owner": "ann"},
}


@pytest.mark.parametrize(
    ("filter", "ids"),
    [
        ({"owner.id": "ann"}, "nested literal"),
        ({"owner.id": "bob"}, "both agreeing"),
        ({"owner.id": None}, "plain"),
        ({"owner.id": {"$ne": "ann"}}, "both agreeing listed plain"),
        ({"owner.id": {"$contains": "cy"}}, "listed"),
        ({"owner.1.id": "cy"}, "listed"),
        ({"owner.2.id": {"$exists": True}}, ""),
        ({"owner.tags.0": "x"}, "nested"),
        ({"owner.since": {"$lt": "2025-01-01"}}, "nested"),
    ],
)
def test_a_dotted_key_reaches_into_dicts_unless_it_is_there_literally(filter, ids):
    assert found(put(Collection(), NESTED), filter) == set(ids.split())


def test_a_row_is_in_a_scope_only_by_every_reading_of_a_dotted_key():
    kb = put(Collection(), NESTED)
    assert found(kb.scoped({"owner.id": "ann"}), None) == {"nested", "literal"}
    assert found(kb.scoped({"owner.id": "bob"}), None) == {"agreeing"}
    assert "both" not in found(kb.scoped({"owner.id": {"$ne": "ann"}}), None)
    for name in ("ann", "bob"):
        view = kb.scoped({"owner.id": name})
        put(view, {f"new {name}": {"owner": {"id": name}}})
        with pytest.raises(ScopeError):
            put(view, {"smuggled": NESTED["both"]})


def test_half_a_surrogate_pair_matches_what_was_stored_but_names_no_scope():
    kb = put(Collection(), {"a": {"file": "caf\udce9"}})
    assert found(kb, {"file": "caf\udce9"}) == found(kb, {"file": {"$contains": "\udce9"}}) == {"a"}
    with pytest.raises(FilterError, match="lone surrogate"):
        kb.scoped({"file": "caf\udce8"})


def test_any_with_many_values_agrees_with_plain_python():
    rng = random.Random(0)

    def text(length):
        return "".join(rng.choices("abc.*|\\( \n\0é😀", k=length))

    rows = {str(i): {"path": text(12)} for i in range(300)} | {"long": {"path": "x" * 30_000}}
    parts = [*(text(5) for _ in range(8_000)), "x" * 25_000]
    wanted = {key for key, row in rows.items() if any(part in row["path"] for part in parts)}
    assert 10 < len(wanted) < 200
    assert found(put(Collection(), rows), {"path": {"$any": parts}}) == wanted


SPELLED = {
    "int": 2020,
    "quoted": "2020",
    "small": "999",
    "price": "4.50",
    "decimal": Decimal("19.99"),
    "true": True,
    "word": "False",
    "date": dt.date(2024, 3, 1),
    "iso": "2024-03-01",
    "noon": "2024-03-01T12:00:00Z",
    "list": [2019, "7"],
    "other": "unknown",
}


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        (2020, "int quoted"),
        ("2020", "int quoted"),
        (2020.0, "int quoted"),
        (4.5, "price"),
        ("4.5", ""),  # Two strings may be versions, so they are compared as text.
        ("19.99", "decimal"),
        ("true", "true"),
        (False, "word"),
        ("false", "word"),
        ("2024-03-01", "date iso"),
        (dt.date(2024, 3, 1), "date iso"),
        ("2024-03-01T13:00:00+01:00", "noon"),
        ({"$in": ["2020", 999]}, "int quoted small"),
        ({"$gt": 1000}, "int quoted"),
        ({"$between": ["1000", "2021"]}, "int quoted"),
        ({"$gte": "2024"}, "iso noon"),
        ({"$lte": 19.99}, "price decimal true word"),
        ({"$between": ["2024-03-01", "2024-03-01"]}, "date iso noon"),
        ({"$all": ["2019", 7]}, "list"),
    ],
)
def test_a_models_values_match_in_any_spelling(condition, ids):
    kb = put(Collection(), {key: {"v": value} for key, value in SPELLED.items()})
    assert found(kb, parse_model_filter({"v": condition})) == set(ids.split())
    negated = parse_model_filter({"$not": {"v": condition}})
    assert found(kb, negated) == SPELLED.keys() - ids.split()


def add(kb, passages):
    kb.add_passages(passages, vectors=np.ones((len(passages), 1, 16)))
    return kb


def test_a_table_answers_a_model_as_one_without_the_hidden_keys_would(monkeypatch):
    rng = random.Random(0)
    with_hidden = []
    without = []
    for i in range(60):
        fields = random_metadata(rng)
        if i % 2:
            fields["a"] = {"b": fields.pop("a.b", None)}
        hidden = rng.sample(KEYS, rng.randrange(4))
        visible = {key: value for key, value in fields.items() if key not in hidden}
        extras = {HIDDEN_KEYS: hidden}
        with_hidden.append(Passage(id=str(i), text="", metadata=fields, extras=extras))
        without.append(Passage(id=str(i), text="", metadata=visible))
    hiding = add(Collection(), with_hidden)
    stripped = add(Collection(), without)
    revealed = 0
    for _ in range(400):
        filter = random_filter(rng)
        wanted = found(stripped, parse_json_filter(filter))
        assert found(hiding, all_of(parse_model_filter(filter))) == wanted, filter
        revealed += found(hiding, parse_json_filter(filter)) != wanted
    assert revealed > 50
    for filter in ({"metadata.b": {"$exists": True}}, lambda fields: "b" in fields):
        assert found(hiding, parse_model_filter(filter)) == found(stripped, filter)
    monkeypatch.setattr(Row, "passage", lambda row: pytest.fail("A row was read for a filter."))
    assert hiding.count(parse_model_filter({"b": None})) == stripped.count({"b": None})


def test_a_refusal_tells_a_model_nothing_of_a_hidden_key():
    secret = Passage(text="", metadata={"tags": ["x"]}, extras={HIDDEN_KEYS: ["tags"]})
    kb = add(Collection(), [secret])
    for filter in ({"tags": "x"}, {"tags__in": "x"}):
        assert kb.count(parse_model_filter(filter)) == 0


def test_the_keys_of_a_tree():
    filter = {"b": 1, "$or": [{"a.c": {"$ne": 1}}, {"b": 2}, {"$id": "x"}, print]}
    assert metadata_keys(parse_filter(filter)) == ["b", "a.c"]
    assert metadata_keys(None) == []
