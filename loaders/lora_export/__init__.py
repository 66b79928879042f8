"""Making new LoRAs: from a stack of others, or from the difference of two models."""
