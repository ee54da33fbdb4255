"""Another store's filter works or is refused by name. It never silently matches nothing."""

import datetime as dt

import pytest

from colplug import Collection, limits
from colplug.errors import FilterError
from colplug.filters import parse_filter
from tests.test_filters import found, put

KITES = {
    "a": {"colour": "blue", "year": 2019, "tags": ["box", "big"], "by": [{"name": "x"}]},
    "b": {"colour": "light blue", "year": 2023, "tags": ["big"], "sold": dt.date(2024, 3, 1)},
    "c": {"colour": None, "tags": [], "size": {"span": 2}},
}
BLUE = {"key": "colour", "match": {"value": "blue"}}
RECENT = {"key": "year", "range": {"gte": 2020, "lt": None}}


@pytest.fixture(scope="module")
def kites():
    with put(Collection(), KITES) as kb:
        yield kb


@pytest.mark.parametrize(
    ("filter", "ids"),
    [
        (BLUE, "a"),
        ({"must": BLUE}, "a"),
        ({"must": [BLUE], "should": None, "must_not": [], "min_should": None}, "a"),
        ({"must": [BLUE, RECENT]}, ""),
        ({"should": [BLUE, RECENT]}, "ab"),
        ({"should": [BLUE, RECENT], "must_not": [BLUE]}, "b"),
        ({"must_not": [{"should": [BLUE, RECENT]}]}, "c"),
        ({"min_should": {"conditions": [BLUE, RECENT], "min_count": 1}}, "ab"),
        ({"min_should": {"conditions": [BLUE, RECENT], "min_count": 2}}, ""),
        ({"$or": [{"must": [BLUE]}, {"year": 2023}]}, "ab"),
        ({"key": "metadata.colour", "match": {"text": "blue"}}, "ab"),
        ({"key": "tags", "match": {"value": "box"}}, "a"),
        ({"key": "tags", "match": {"any": ["big", "bo"]}}, "ab"),
        ({"key": "tags", "match": {"except": ["big"]}}, "a"),
        ({"key": "colour", "match": {"except": ["blue"]}}, "b"),
        ({"key": "by[].name", "match": {"value": "x"}}, "a"),
        ({"key": "tags[0]", "match": {"value": "big"}}, "b"),
        ({"key": "size.span", "range": {"gt": 1, "lte": 2}}, "c"),
        ({"key": "sold", "range": {"gt": "2024-02-01T00:00:00Z"}}, "b"),
        ({"key": "page_content", "match": {"text": "b"}}, "b"),
        ({"must": [{"is_empty": {"key": "tags"}}]}, "c"),
        ({"must": [{"is_empty": {"key": "sold"}}]}, "ac"),
        ({"should": [{"is_null": {"key": "colour"}}, {"is_null": {"key": "sold"}}]}, "c"),
        ({"must": [{"has_id": ["a", "c", 7]}]}, "ac"),
        ({"metadata.colour": "blue"}, "a"),
        ({"meta.size.span": {"$gt": 1}}, "c"),
        ({"$or": [{"tags": "box"}, {"tags": {"$contains": "box"}}]}, "a"),
        ({"tags": "absent"}, ""),
    ],
)
def test_filters_that_work(kites, filter, ids):
    assert found(kites, filter) == set(ids)


@pytest.mark.parametrize(
    ("filter", "named"),
    [
        ({"must": [{"key": "tags", "values_count": {"gt": 1}}]}, "Qdrant's .* values_count"),
        ({"must": [{"nested": {"key": "by", "filter": {}}}]}, "Qdrant's .* nested"),
        ({"must": [{"key": "colour", "value": "blue"}]}, "Qdrant's condition"),
        ({"key": "colour", "match": {"phrase": "blue"}}, "Qdrant's match on phrase"),
        ({"key": "by[].age", "range": {"gt": 1}}, "Qdrant's range over a list"),
        ({"min_should": {"conditions": [BLUE] * 3, "min_count": 2}}, "Qdrant's min_should"),
        ({"must": []}, "Qdrant"),
        ({"tags": "box"}, r"Pinecone and MongoDB.*\$contains"),
        ({"tags": {"$in": ["box"]}, "year": 2019}, "Pinecone"),
        ({"tags": {"$nin": ["box"]}}, "Pinecone"),
        ({"by.name": "x"}, "MongoDB"),
        ({"$nor": [{"year": 1}]}, r"MongoDB's: here write \$not"),
        ({"tags": {"$elemMatch": {"$eq": "box"}}}, "MongoDB"),
        ({"colour": {"$regex": "B", "$options": "i"}}, "MongoDB"),
        ({"path": ["colour"], "operator": "Equal", "valueText": "blue"}, "Weaviate"),
        ({"operator": "And", "operands": [{"path": ["colour"]}]}, "Weaviate"),
        ({"term": {"colour": "blue"}}, "Elasticsearch"),
        ({"bool": {"filter": []}}, "Elasticsearch"),
        ({"match_all": {}}, "Elasticsearch"),
        ({"must": [{"match": {"colour": "blue"}}]}, "Elasticsearch"),
        ({"filter": [{"range": {"year": {"gte": 1}}}]}, "Elasticsearch"),
        ([{"term": {"metadata.colour.keyword": "blue"}}], "Elasticsearch"),
        ({"field": "meta.colour", "operator": "==", "value": "blue"}, "Haystack"),
        ({"field": "meta.colour", "value": "blue"}, "Haystack"),
        ({"operator": "AND", "conditions": [{"field": "meta.colour"}]}, "Haystack"),
        ({"filters": [{"key": "colour", "value": "blue"}], "condition": "and"}, "LlamaIndex"),
        ({"key": "colour", "value": "blue", "operator": "=="}, "LlamaIndex"),
        ({"value": "blue", "key": "colour"}, "LlamaIndex"),
        ({"andAll": [{"equals": {"key": "colour", "value": "blue"}}]}, "Bedrock"),
        ("colour = 'blue'", "SQL, Milvus"),
        ({"expr": "year in [2019]"}, "SQL, Milvus"),
        ({'metadata["colour"]': "blue"}, "Milvus"),
        ('{"colour": "blue"}', "json.loads"),
        ({"year >=": 2020}, "Databricks"),
        ({"year__gte": 2020}, "Django"),
        ({"year": {"gte": 2020}}, r"write \$gte"),
        ({"year": {">": 2020}}, r"Write \$gt"),
        ({"OR": [{"year": 2019}]}, r"'OR' for \$or"),
        ({"not": {"year": 2019}}, r"'not' for \$not"),
        ({"any_of": [{"year": 2019}]}, "another store's group"),
        ({"where": {"colour": "blue"}}, "pass what is inside"),
        ({"size": {"span": 2}}, '"size.span"'),
    ],
)
def test_filters_that_are_refused(kites, filter, named):
    for call in (kites.count, lambda given: kites.delete(filter=given)):
        with pytest.raises(FilterError, match=named):
            call(filter)
    assert kites.count() == len(KITES)


@pytest.mark.parametrize(
    "fields",
    [
        {"must": "read", "should": True},
        {"filter": "sepia"},
        {"filter": "year > 3"},
        {"key": "colour", "value": "blue"},
        {"field": "physics", "value": 3, "operator": "night shift"},
        {"path": "a/b", "operator": "night shift", "value": 1},
        {"term": "spring", "match": 1, "range": "wide", "and": 1},
        {"year__gte": 2020, "a->b": 1},
        {"metadata.colour": "green"},
    ],
)
def test_a_real_key_of_such_a_name_still_works(fields):
    kb = put(Collection(), KITES | {"real": fields})
    assert found(kb, fields) == {"real"}
    assert found(kb, {key: {"$eq": value} for key, value in fields.items()}) == {"real"}
    assert found(kb, {key: [value, "other"] for key, value in fields.items()}) == {"real"}


def test_a_real_key_that_holds_dicts_works_with_its_operator():
    kb = put(Collection(), KITES | {"real": {"must": [BLUE]}})
    assert found(kb, {"must": {"$eq": [BLUE]}}) == {"real"}


def test_a_refusal_tells_nothing_of_rows_outside_the_scope(kites):
    view = kites.scoped({"year": 2023})
    assert found(view, {"tags": "box"}) == found(view, {"size__gte": 1}) == set()


def test_the_limits_hold_for_qdrants_filters():
    circular = {}
    circular["must"] = [circular]
    many_values = {"key": "n", "match": {"any": range(limits.FILTER_VALUES + 1)}}
    for filter, cause in [
        (circular, "deep"),
        ({"should": [BLUE] * (limits.FILTER_CONDITIONS + 1)}, "conditions"),
        (many_values, "values"),
    ]:
        with pytest.raises(FilterError, match=cause):
            parse_filter(filter)
    widest = {"should": [BLUE] * limits.FILTER_CONDITIONS}
    assert parse_filter(parse_filter(widest)) == parse_filter(widest)


def test_a_scope_in_another_dialect_neither_leaks_nor_is_silently_empty(kites):
    assert found(kites.scoped({"tags": {"$nin": ["box"]}}), None) == {"b", "c"}
    for scope, named in [({"tags": {"$in": ["box"]}}, "Pinecone"), ({"year__gte": 2020}, "Django")]:
        with pytest.raises(FilterError, match=named):
            kites.scoped(scope).count()


def test_a_refusal_does_not_depend_on_deleted_rows_or_on_other_tenants():
    kb = put(Collection(), KITES | {"gone": {"tags": "x"}, "other": {"tags": "y", "year": 1}})
    assert found(kb, {"tags": "box"}) == set()  # Among single values, a list is just unequal.
    kb.delete(["gone"])
    with pytest.raises(FilterError, match="Pinecone"):
        kb.scoped({"year": {"$gt": 1}}).count({"tags": {"$nin": ["box"]}})
