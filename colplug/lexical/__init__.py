"""BM25 over posting lists that are derived from the table."""
