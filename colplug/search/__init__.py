"""The stages of a search. Start at `searcher`."""
