"""Search a PDF's pages as images, and draw where each word of the question matched.

python examples/search_pages.py [MODEL]
"""

import sys
import tempfile
from pathlib import Path

from colplug import Collection

QUESTION = "how hard should I pump up the tyres?"

kb = Collection(model=sys.argv[1] if len(sys.argv) > 1 else "visual")
kb.add_files(Path(__file__).parent / "sample" / "manual.pdf")

[hit] = kb.search(QUESTION, k=1)
print(f"manual.pdf, page {hit.metadata['page']} ({hit.score:.2f})")

picture = Path(tempfile.mkdtemp(), "heat-maps.png")
kb.explain(QUESTION, hit.id).draw().save(picture)
print(f"The heat maps are in {picture}")
