"""The residual codec, token pooling, and MaxSim straight from the stored codes."""
