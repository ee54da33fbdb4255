"""The core's filters, against a plain Python evaluator."""

import datetime as dt
import enum
import operator
import random
import re
from decimal import Decimal

import numpy as np
import pytest

from colplug import Collection, Passage, limits
from colplug.errors import FilterError
from colplug.filters import And, Condition, Not, compare, parse_filter, parse_model_filter
from colplug.filters.operators import OPERATORS

KEYS = ["a", "b", "a.b", 'it\'s "q"', "", "é😀", "x') OR 1=1 --"]
NUMBERS = [0, 1, -1, 2, 1.0, 2.5, -0.0, True, False, 2**53, 2**53 + 1, 10**30, 1e30, Decimal("2.5")]
NUMBERS += [float("inf"), float("nan")]
STRINGS = [
    "",
    "a",
    "A",
    "ab",
    "b a",
    "1",
    "5%",
    "a_b",
    "a\nb",
    "\0",
    "İ",
    "ß",
    "ΑΣ",
    "😀",
    "' OR '1",
]
STRINGS += ["2024-03-01", "2024-03-01T12:00:00", "2024-03-02T00:30:00+02:00", "2024-13-45"]
TIMES = [dt.date(2024, 3, 1), dt.date(2024, 3, 2), dt.datetime(2024, 3, 1), dt.date.min]
TIMES += [dt.datetime(2024, 3, 1, 12), dt.datetime.fromisoformat("2024-03-02T00:30:00+02:00")]
ORDERED = NUMBERS + STRINGS + TIMES
NESTED = [[], ["a"], ["a", 1], [1.0, "a"], [None], [[1], 2], ("a",), {"a": 1}, {}, {1, 2}]
VALUES = [*ORDERED, *NESTED, None, b"a"]
ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def as_time(value):
    if isinstance(value, str):
        try:
            return (dt.date if len(value) == 10 else dt.datetime).fromisoformat(value)
        except ValueError:
            return None
    return value if isinstance(value, dt.date) else None


def moment(time):
    time = time if isinstance(time, dt.datetime) else dt.datetime(time.year, time.month, time.day)
    return time if time.tzinfo else time.replace(tzinfo=dt.UTC)


def ordered(stored, test, bound):
    if isinstance(stored, dt.date) or isinstance(bound, dt.date):
        stored, bound = as_time(stored), as_time(bound)
        if stored is None or bound is None:
            return False
        if isinstance(bound, dt.datetime):
            return test(moment(stored), moment(bound))
        day = moment(stored)  # A date as a bound stands for its whole day.
        return test((day - moment(bound)).days, 0)
    try:
        return test(stored, bound)
    except TypeError, ArithmeticError:
        return False


def contains(stored, item):
    if isinstance(stored, str):
        return isinstance(item, str) and item in stored
    return isinstance(stored, list | tuple | set | dict) and any(item == each for each in stored)


def like(stored, pattern):
    regex = "".join({"%": ".*", "_": "."}.get(c, re.escape(c)) for c in pattern)
    return bool(re.fullmatch(regex, stored, re.DOTALL))


def holds(metadata, key, name, value):
    stored = metadata.get(key)
    text = isinstance(stored, str)
    if name in ORDERINGS:
        return ordered(stored, ORDERINGS[name], value)
    return {
        "$eq": lambda: stored == value,
        "$ne": lambda: stored != value,
        "$neq": lambda: stored != value,
        "$in": lambda: any(stored == each for each in value),
        "$nin": lambda: all(stored != each for each in value),
        "$between": lambda: (
            ordered(stored, operator.ge, value[0]) and ordered(stored, operator.le, value[1])
        ),
        "$contains": lambda: contains(stored, value),
        "$not_contains": lambda: not contains(stored, value),
        "$any": lambda: any(contains(stored, each) for each in value),
        "$all": lambda: stored is not None and all(contains(stored, each) for each in value),
        "$exists": lambda: (key in metadata) == value,
        "$empty": lambda: (stored in (None, "", [])) == value,
        "$substring": lambda: text and value in stored,
        "$isubstring": lambda: text and value.lower() in stored.lower(),
        "$like": lambda: text and like(stored, value),
        "$ilike": lambda: text and like(stored.replace("A", "a"), value.lower()),
        "$regex": lambda: text and bool(re.search(value, stored)),
        "$not_regex": lambda: not (text and re.search(value, stored)),
    }[name]()


def reference(filter, metadata):
    def entry(key, value):
        if key in ("$and", "$or", "$not"):
            parts = [reference(part, metadata) for part in value]
            return {"$and": all(parts), "$or": any(parts), "$not": not any(parts)}[key]
        return all(holds(metadata, key, name, item) for name, item in value.items())

    return all(entry(key, value) for key, value in filter.items())


def random_operand(rng, name):
    if name in ("$in", "$nin", "$any", "$all"):
        return rng.sample(VALUES, rng.choice([0, 1, 2, 2, 12]))
    if name == "$between":
        return rng.choices(rng.choice([NUMBERS, STRINGS, TIMES]), k=2)
    if name in ("$exists", "$empty"):
        return rng.random() < 0.5
    if "like" in name:
        return "".join(rng.choices("%%_aAb.", k=rng.randrange(4)))
    if "regex" in name:
        return rng.choice(["^a", "a.b", "[0-9]{4}", "", "a|😀"])
    return rng.choice(STRINGS if "substring" in name else ORDERED if name in ORDERINGS else VALUES)


def random_filter(rng, depth=0):
    filter = {}
    for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2])):
        if depth < 3 and rng.random() < 0.3:
            parts = [random_filter(rng, depth + 1) for _ in range(rng.randrange(4))]
            filter[rng.choice(["$and", "$or", "$not"])] = parts
        else:
            names = rng.sample(list(OPERATORS), rng.choice([1, 1, 1, 2]))
            filter[rng.choice(KEYS)] = {name: random_operand(rng, name) for name in names}
    return filter


def random_metadata(rng):
    return {key: rng.choice(VALUES) for key in KEYS if rng.random() < 0.8}


def put(kb, rows):
    vectors = np.random.default_rng(len(rows)).normal(size=(len(rows), 2, 16))
    kb.add(list(rows), ids=list(rows), metadatas=list(rows.values()), vectors=vectors)
    return kb


def found(kb, filter):
    return {passage.id for passage in kb.find(filter)}


@pytest.fixture(scope="module")
def mixed():
    rng = random.Random(0)
    rows = {str(i): random_metadata(rng) for i in range(200)}
    with put(Collection(), rows) as kb:
        yield kb, {passage.id: passage.metadata for passage in kb.find()}


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_agrees_with_plain_python(mixed, name):
    (kb, rows), rng, sizes = mixed, random.Random(name), set()
    for _ in range(80):
        filter = {rng.choice(KEYS): {name: random_operand(rng, name)}}
        wanted = {key for key, metadata in rows.items() if reference(filter, metadata)}
        assert found(kb, filter) == wanted, filter
        sizes.add(len(wanted))
    assert len(sizes) > 2


def test_nested_filters_apply_to_count_and_before_the_top_k(mixed):
    (kb, rows), rng = mixed, random.Random(1)
    query = np.random.default_rng(1).normal(size=(3, 16))
    ranked = [hit.id for hit in kb.search(query, len(rows))]
    for _ in range(400):
        filter = random_filter(rng)
        wanted = [key for key in ranked if reference(filter, rows[key])]
        assert kb.count(filter) == len(wanted), filter
        assert [hit.id for hit in kb.search(query, 3, filter=filter)] == wanted[:3], filter


def test_columns_follow_adds_upserts_and_deletes():
    rng, rows, kb = random.Random(2), {}, Collection()
    for size in (5, 1, 400, 20, 400, 3):  # 400 new values make a column sort itself again.
        new = {str(rng.randrange(600)): random_metadata(rng) for _ in range(size)}
        for metadata in new.values():
            metadata |= {"n": rng.random(), "s": f"W{rng.random()}"}
        put(kb, new)
        rows = {passage.id: passage.metadata for passage in kb.find()}
        fresh = [{"n": {"$gt": 0.3}}, {"s": {"$lte": "W0.5"}}, {"s": {"$isubstring": "w0.1"}}]
        for filter in fresh + [random_filter(rng) for _ in range(25)]:
            wanted = {key for key, metadata in rows.items() if reference(filter, metadata)}
            assert found(kb, filter) == wanted, filter
        filter = {"n": {"$lt": 0.2}, "$or": [random_filter(rng), {"a": {"$exists": True}}]}
        gone = {key for key, metadata in rows.items() if reference(filter, metadata)}
        assert kb.delete(filter=filter) == len(gone)
        assert found(kb, None) == rows.keys() - gone


class Colour(enum.Enum):
    RED = 1


@pytest.fixture(scope="module")
def small():
    day = dt.date(2024, 3, 1)
    rows = {
        "x": {"n": 1, "c": Colour.RED, "v": np.array([1, 2]), "day": day, "$or": "odd"},
        "y": {"n": 2, "day": "2024-03-01", "$colplug": ["int", "0x1"]},
        "z": {"n": "1"},
    }
    with put(Collection(), rows) as kb:
        kb.add_passages(
            [Passage(id="w", text="Some words", source="f")], vectors=[np.ones((1, 16))]
        )
        yield kb


@pytest.mark.parametrize(
    ("filter", "ids"),
    [
        ({}, "wxyz"),
        ({"n": 1}, "x"),
        ({"n": None}, "w"),
        ({"n": [1, "1"]}, "xz"),
        ({"n": range(2, 9)}, "y"),
        ({"n": np.array([2, 3])}, "y"),
        ({"n": {"$gt": np.float32(1.5)}}, "y"),
        ({"n": {"$in": [np.int64(2)]}}, "y"),
        ({"n": "\ud800"}, ""),
        ({"n": {"$contains": "\ud800"}}, ""),
        ({"c": Colour.RED}, "x"),
        ({"c": {"$ne": Colour.RED}}, "wyz"),
        ({"v": {"$eq": np.array([1, 2])}}, "x"),
        ({"$not": {"n": 1}}, "wyz"),
        ({"$or": [lambda metadata: metadata.get("n") == 2, {"n": 1}]}, "xy"),
        ({"$id": ["x", "w"]}, "wx"),
        ({"$source": "f"}, "w"),
        ({"$text": {"$contains": "words"}}, "w"),
        ({"$text": {"$isubstring": "SOME"}}, "w"),
        (compare("$or", "$eq", "odd"), "x"),
        (compare("$colplug", "$contains", "int"), "y"),
        (parse_model_filter({"day": "2024-03-01"}), "xy"),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, str) else "",
)
def test_shorthands_and_special_keys(small, filter, ids):
    assert found(small, filter) == set(ids)


def test_a_function_sees_nothing_outside_its_scope(small):
    seen = []
    assert small.scoped({"n": 2}).count({"$not": seen.append}) == 1
    assert [metadata["n"] for metadata in seen] == [2]


def test_a_scope_does_not_follow_later_edits_of_its_filter(small):
    allowed, exactly = [1], [1, 2]
    view = small.scoped({"n": allowed, "v": {"$eq": exactly}})
    allowed[0] = exactly[0] = 2
    assert found(view, None) == {"x"}


@pytest.mark.parametrize(
    ("filter", "message"),
    [
        ({"n": {"$gtt": 1}}, "Unknown filter operator '.gtt' on 'n'"),
        ({"n": {"inner": 1}}, "Unknown filter operator 'inner'"),
        ({"$xor": []}, "Unknown filter operator"),
        ({"n": {}}, "empty"),
        ({1: 1}, "keys are strings"),
        ("n = 1", "a dict or a function"),
        ({"$and": {"n": 1}}, "takes a list"),
        ({"n": {"$in": "ab"}}, "expected a list"),
        ({"n": {"$in": np.array(1)}}, "expected a list"),
        ({"n": {"$between": [1]}}, "lowest, highest"),
        ({"n": {"$gt": None}}, "a number, a string or a date"),
        ({"n": {"$exists": "false"}}, "true or false"),
        ({"n": {"$exists": np.ones(2)}}, "true or false"),
        ({"n": {"$like": 1}}, "must be a string"),
        ({"n": {"$regex": "("}}, "regex on 'n'"),
        ({"n": {"$ne": (i for i in [1])}}, "generator"),
        ({"n": {"$nin": [object()]}}, "object"),
        (And(({"n": 1},)), "only its own nodes"),
        (Condition("n", "in", "ab"), "tuple of values"),
        (Condition("n", "near", 1), "Unknown filter operator"),
        (Condition("n", "exists", field="extras"), "unknown field"),
    ],
)
def test_a_bad_filter_is_refused_even_by_an_empty_table(filter, message):
    with pytest.raises(FilterError, match=message):
        Collection().count(filter)


def nested(depth):
    filter = {"n": 1}
    for _ in range(depth):
        filter = {"$not": filter, "other": {"$ne": 0}}
    return filter


def test_filters_at_the_limits_work(small):
    many, pairs = limits.FILTER_CONDITIONS, limits.FILTER_CONDITIONS // 2
    assert found(small, parse_model_filter(nested(limits.FILTER_DEPTH))) == {"x", "z"}
    assert found(small.scoped(nested(limits.FILTER_DEPTH)), None) == {"x"}
    assert found(small, {"$or": [{"n": i + 2} for i in range(many)]}) == {"y"}
    assert found(small, {"$or": [{"$and": [{"n": i}, {"c": 1}]} for i in range(pairs)]}) == {"x"}
    assert found(small, {"n": list(range(limits.FILTER_VALUES))}) == {"x", "y"}


def test_filters_past_the_limits_are_refused():
    circular, circular_value, wide, tree = {}, [], {"n": 1}, Condition("n", "exists")
    circular["$not"] = circular
    circular_value.append(circular_value)
    wide_value, wide_tree, most = [1], tree, list(range(limits.FILTER_VALUES))
    for _ in range(60):  # These are small in memory, and astronomical when walked.
        wide, wide_value = {"$or": [wide, wide]}, [wide_value, wide_value]
        wide_tree = And((wide_tree, wide_tree))
    for _ in range(5_000):
        tree = Not(tree)
    pairs = [{"a": i, "b": i} for i in range(limits.FILTER_CONDITIONS // 2)]
    for cause, filters in {
        "deep": [nested(limits.FILTER_DEPTH + 1), circular, tree],
        "conditions": [{"$or": [*pairs, {"a": 0}]}, wide, wide_tree, {"$and": [{}] * 10**6}],
        "values": [
            {"n": [*most, 0]},
            {"n": range(10**30)},
            {"$or": [{"n": most}] * 1_000},
            {"n": {"$eq": circular_value}},
            {"n": {"$eq": wide_value}},
            Condition("n", "in", (*most, 0)),
        ],
    }.items():
        for filter in filters:
            with pytest.raises(FilterError, match=cause):
                parse_filter(filter)
