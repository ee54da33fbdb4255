"""A search service: `KB=path/to/kb uvicorn app:app --workers 2`. See docs/deployment.md."""

import contextlib
import os
from typing import Annotated

from fastapi import FastAPI, Query, Request

from colplug import Collection


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI):
    with Collection(os.environ["KB"], create=False) as kb:
        kb.warm()  # The worker takes no request until this is done.
        yield {"kb": kb}


app = FastAPI(lifespan=lifespan)


@app.get("/search")
def search(
    request: Request,
    q: Annotated[str, Query(min_length=1, max_length=1_000)],
    k: Annotated[int, Query(ge=1, le=50)] = 4,
):
    """Not `async`, so it runs on a thread. Searches release the GIL, and share the collection."""
    hits = request.state.kb.search(q, k)
    return [hit.model_dump(include={"id", "score", "text", "source"}) for hit in hits]
