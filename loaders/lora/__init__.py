"""LoRAs: reading them, finding their weights, and their arithmetic."""
