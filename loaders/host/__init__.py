"""The only code under loaders/ that touches ComfyUI, always through api.host()."""
