"""From a live model back to a checkpoint."""
