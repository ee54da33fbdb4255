"""Why ColBERT ranks one passage above another, and what averaging its vectors would leave."""

import numpy as np
import rich
from rich.table import Table

from colplug import Collection

QUERY = "refund window damaged"
TEXTS = {
    "returns": "returns within thirty days if broken",
    "delivery": "delivery takes three days by courier",
}

kb = Collection()
kb.add(TEXTS.values(), ids=TEXTS.keys())
hits = kb.search(QUERY, k=2, mode="maxsim")
explanations = [kb.explain(QUERY, hit.id, mode="maxsim") for hit in hits]


def mean_pooled(vectors: np.ndarray) -> np.ndarray:
    mean = vectors.mean(axis=0)
    return mean / np.linalg.norm(mean)


query = mean_pooled(kb.encoder.encode_queries([QUERY])[0])
passages = map(mean_pooled, kb.encoder.encode_documents(hit.text for hit in hits))

table = Table("query token", *(hit.text for hit in hits), title=QUERY)
for matches in zip(*(why.matches for why in explanations), strict=True):
    cells = (f"{m.similarity:5.2f}  {m.matched}{'' if m.found else ' (weak)'}" for m in matches)
    table.add_row(matches[0].query_token, *cells)
table.add_section()
table.add_row("MaxSim", *(f"{hit.score:5.2f}" for hit in hits))
table.add_row("mean-pooled", *(f"{query @ passage:5.2f}" for passage in passages))
rich.print(table)

# An explanation also prints by itself, in a terminal or a notebook.
rich.print(explanations[0])
