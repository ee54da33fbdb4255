"""Swap a VectorStoreIndex for ColBERT. Only the import and the class's name change."""

import tempfile
from pathlib import Path

from llama_index.core import SimpleDirectoryReader, StorageContext, load_index_from_storage
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.colplug import ColplugIndex

reader = SimpleDirectoryReader(
    Path(__file__).parent / "sample", required_exts=[".md"], filename_as_id=True
)
documents = reader.load_data()

index = ColplugIndex.from_documents(documents)  # Was: VectorStoreIndex.from_documents(documents)

for found in index.as_retriever(similarity_top_k=2).retrieve("refund window damaged"):
    print(f"{found.score:.3f}  {found.metadata['file_name']}")

only = MetadataFilters(filters=[MetadataFilter(key="file_name", value="warranty.md")])
[found] = index.as_retriever(filters=only).retrieve("refund window damaged")
print(f"{found.score:.3f}  {found.metadata['file_name']} (filtered)")

with tempfile.TemporaryDirectory() as folder:
    index.storage_context.persist(folder)
    index = load_index_from_storage(StorageContext.from_defaults(persist_dir=folder))

documents[0].set_content("Charge the battery indoors. A full charge now takes three hours.")
changed = index.refresh_ref_docs(documents)
print(f"After loading, {sum(changed)} of {len(changed)} documents had to be encoded again.")
