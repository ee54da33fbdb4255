"""Arrays, threads and cache files: what every layer uses."""
