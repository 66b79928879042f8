"""Saves from a node, into ComfyUI's output folder."""
