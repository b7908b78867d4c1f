"""One attention layer, taken from a saved model."""

from .layer import CheckpointLayer, load_layer

__all__ = ["CheckpointLayer", "load_layer"]
