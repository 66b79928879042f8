"""From a checkpoint to the host's MODEL, CLIP, VAE or MODEL_PATCH."""
