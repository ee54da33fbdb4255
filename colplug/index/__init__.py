"""Candidate generation: centroids of the token vectors, and inverted lists over them."""
