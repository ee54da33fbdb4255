"""Indexing a Ray Dataset. Each actor holds one encoder, and writes to the table as any process."""

from colplug.errors import require_extra

require_extra("ray", "ray")

from colplug.ray.cluster import local_cluster  # noqa: E402
from colplug.ray.indexing import index_dataset  # noqa: E402

__all__ = ["index_dataset", "local_cluster"]
