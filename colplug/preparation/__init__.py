"""`colplug prepare`: a cache folder from which a server starts at once."""
