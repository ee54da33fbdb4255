"""What holds for every store, retriever and tool of both frameworks."""

import ast
import inspect
from pathlib import Path

import pytest
from llama_index.retrievers.colplug import ColplugRetriever as LlamaRetriever
from llama_index.tools.colplug import ColplugToolSpec
from llama_index.vector_stores.colplug import ColplugIndex
from llama_index.vector_stores.colplug import ColplugVectorStore as LlamaStore

from colplug import Collection, Explanation
from colplug.adapters import DEFAULT_NAME, TableOptions
from langchain_colplug import ColplugRetriever, ColplugVectorStore, create_search_tool

OPENERS = {
    "LangChain store": lambda **given: ColplugVectorStore(**given).collection,
    "LangChain retriever": lambda **given: ColplugRetriever(**given).vectorstore.collection,
    "LangChain tool": lambda **given: create_search_tool(**given).core_tool.collection,
    "LlamaIndex store": lambda **given: LlamaStore(**given).client,
    "LlamaIndex index": lambda **given: ColplugIndex(**given).collection,
    "LlamaIndex retriever": lambda **given: LlamaRetriever(**given).collection,
    "LlamaIndex tools": lambda **given: ColplugToolSpec(**given).collection,
}
every_opener = pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)


def test_the_table_options_are_the_collections_own():
    parameters = inspect.signature(Collection).parameters
    assert parameters.keys() == {"uri", "name", *TableOptions.__annotations__}
    assert parameters["name"].default == DEFAULT_NAME


@every_opener
def test_every_table_option_reaches_the_collection(opener, tmp_path, tiny_model):
    options = {"model": tiny_model, "storage": "int2", "pool_factor": 2, "storage_options": {}}
    settings = opener(uri=tmp_path, create=True, cache_bytes=1 << 20, **options).settings
    assert (settings.storage, settings.pool_factor) == ("int2", 2)
    with pytest.raises(ValueError, match="cache_bytes must be"):
        opener(uri=tmp_path, cache_bytes=0)
    with pytest.raises(TypeError, match="no argument 'cache_byte'"):
        opener(uri=tmp_path, cache_byte=1)


@every_opener
def test_other_stores_names_find_the_same_table(opener, tmp_path):
    for name in ("docs", "docs.acme"):
        Collection(tmp_path, name).add([name], ids=[name], vectors=[[[1.0, 0.0]]])
    for arguments, name in (
        ({"uri": tmp_path, "collection_name": "docs"}, "docs"),
        ({"path": tmp_path, "collection_name": "docs", "batch_size": 20}, "docs"),
        ({"uri": tmp_path, "index_name": "docs", "namespace": "acme"}, "docs.acme"),
    ):
        assert [passage.id for passage in opener(**arguments).find()] == [name]


@every_opener
@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"index_name": "docs"}, "uri="),
        ({"client": object(), "collection_name": "docs"}, "uri="),
        ({"url": "s3cr3t"}, "uri="),
        ({"location": "s3cr3t"}, "uri="),
        ({"pinecone_index": object(), "api_key": "s3cr3t"}, "uri="),
        ({"uri": ":memory:", "force_recreate": True}, "reset_collection"),
        ({"uri": ":memory:", "name": "one", "collection_name": "two"}, "not both"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(opener, arguments, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy) as refusal:
        opener(**arguments)
    assert "s3cr3t" not in str(refusal.value)


@every_opener
def test_a_persist_folder_is_refused(opener, tmp_path):
    ColplugIndex().storage_context.persist(tmp_path)
    with pytest.raises(ValueError, match="load_index_from_storage"):
        opener(uri=tmp_path)


def test_indexed_files_read_well_through_both_frameworks_and_the_tools(kb, tmp_path):
    (folder := tmp_path / "files").mkdir()
    sections = {"Orchard": "apple banana. ", "Zoo": "tiger zebra. ", "Coast": "glacier harbour. "}
    text = "".join(f"## {heading}\n\n{words * 50}\n\n" for heading, words in sections.items())
    (folder / "guide.md").write_text(f"# Guide\n\n{text}", "utf-8")
    store, index = ColplugVectorStore(collection=kb), ColplugIndex(collection=kb)
    store.collection.add_files([folder])
    assert index.vector_store.collection.add_files([folder]).unchanged == [folder / "guide.md"]

    [document] = store.similarity_search("tiger zebra", 1)
    [found] = index.as_retriever(similarity_top_k=1).retrieve("tiger zebra")
    assert (found.id_, found.text) == (document.id, document.page_content)
    assert found.metadata == document.metadata
    assert document.metadata["source"].endswith("guide.md")
    assert document.metadata["heading"].endswith("Zoo")
    assert list(index.ref_doc_info) == [found.node.ref_doc_id]

    store.update_document(document.id, document)  # The row is now the last that was written.
    spec = ColplugToolSpec(collection=kb)
    [result] = spec.search("tiger zebra", k=1).results
    assert result.metadata["line"] == document.metadata["line"]
    headings = [part.metadata["heading"] for part in spec.read(source=result.source).passages]
    assert [heading.split(" > ")[-1] for heading in headings] == list(sections)
    assert [each.title for each in spec.describe().documents] == ["Guide"]


def test_adapters_import_only_the_cores_public_face():
    allowed = {"colplug.adapters", "colplug.errors", "colplug.filters", "colplug.tool", "colplug"}
    imported = {
        node.module
        for file in (Path(__file__).parents[1] / "integrations").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "colplug"
    }
    assert imported == allowed


@pytest.mark.parametrize(
    "owner",
    [Collection, Explanation, ColplugVectorStore, ColplugRetriever, ColplugIndex, LlamaStore],
)
def test_the_signature_of_every_method_can_be_inspected(owner):
    """A type that is imported only for the type checker would raise NameError here."""
    for name, method in inspect.getmembers_static(owner, inspect.isfunction):
        if "colplug" in method.__module__ and not name.startswith("__annotate"):
            assert inspect.signature(method).return_annotation is not inspect.Signature.empty
