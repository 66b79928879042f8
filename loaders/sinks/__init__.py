"""Where a checkpoint ends up outside ComfyUI: a file, a torch module or MLX arrays."""
