"""What a live ModelPatcher holds: which model, its original weights, and our patches on them."""
