"""Apply LoRAs to a live model."""
