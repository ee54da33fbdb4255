"""Keep your retriever, and let ColBERT order what it finds. No table is needed."""

from pathlib import Path

from llama_index.core import SimpleDirectoryReader, SummaryIndex
from llama_index.postprocessor.colplug import ColplugRerank

sample = Path(__file__).parent / "sample"
documents = SimpleDirectoryReader(sample, required_exts=[".md"]).load_data()
retriever = SummaryIndex.from_documents(documents).as_retriever()  # Any retriever will do.
rerank = ColplugRerank(top_n=3)  # For a query engine: node_postprocessors=[rerank]

question = "How should I keep the battery over winter?"
for found in rerank.postprocess_nodes(retriever.retrieve(question), query_str=question):
    print(f"{found.score:.3f}  {found.metadata['file_name']}")
