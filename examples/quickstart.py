"""Index a bicycle shop's help pages and its PDF manual, and ask them some questions."""

from pathlib import Path

from colplug import Collection

kb = Collection()  # Give it a folder to keep the table on disk.
kb.add_files(Path(__file__).parent / "sample")

for question in (
    "can I get a refund if it came damaged?",
    "how hard should I pump up the tyres?",
    "my display shows E-5030",
):
    [hit] = kb.search(question, k=1)
    file = Path(hit.metadata["source"]).name
    unit = "page" if "page" in hit.metadata else "line"
    _heading, _, text = hit.text.partition("\n\n")
    print(question)
    print(f"  {file}, {unit} {hit.metadata[unit]} ({hit.score:.2f}): {' '.join(text.split())}\n")
