"""Servers that offer a collection to other programs."""
