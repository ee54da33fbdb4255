# In a clone:  docker build -f examples/server/Dockerfile -t search .
#              docker run --read-only --tmpfs /tmp -v "$PWD/kb:/data/kb:ro" -p 8000:8000 search

FROM python:3.14-slim AS build
COPY . /src
# Preparing a model takes torch. Serving it does not.
RUN PIP_COMPILE=0 python /src/scripts/install --into /build ""
RUN /build/bin/colplug prepare /prepared
RUN python /src/scripts/install --slim --into /app/venv
RUN /app/venv/bin/python -m pip install --quiet fastapi uvicorn
COPY examples/server/app.py /app/app.py

FROM python:3.14-slim
COPY --from=build /app /app
COPY --from=build /prepared /app/cache
ENV COLPLUG_CACHE=/app/cache COLPLUG_SEGMENTS=/tmp/segments HF_HUB_OFFLINE=1 KB=/data/kb
ENV WEB_CONCURRENCY=2 UVICORN_HOST=0.0.0.0 UVICORN_PORT=8000
USER nobody
CMD ["/app/venv/bin/uvicorn", "--app-dir", "/app", "app:app"]
