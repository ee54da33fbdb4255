"""One reader for each family of formats. None reaches the network or runs what a file holds."""
