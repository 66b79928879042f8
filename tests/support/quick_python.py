"""Saves work that every process with ComfyUI in it would repeat. A server loads it as a node pack."""

import gc
import os
import sys
from functools import cache

from transformers import CLIPTokenizer, Qwen2Tokenizer, T5TokenizerFast

NODE_CLASS_MAPPINGS = {}


def _share(kind):
    """ComfyUI reads its vocabularies again for every text encoder, which takes a second."""
    load = kind.from_pretrained

    @cache
    def load_once(path):
        tokenizer = load(path)
        tokenizer.get_vocab = cache(tokenizer.get_vocab)
        return tokenizer

    def from_pretrained(path, *arguments, **options):
        if arguments or options:  # not one of ComfyUI's own
            return load(path, *arguments, **options)
        return load_once(path)

    kind.from_pretrained = from_pretrained


for kind in (CLIPTokenizer, Qwen2Tokenizer, T5TokenizerFast):
    _share(kind)

# Nothing here must outlive a power cut. Other processes still flush, and so does Windows, where flushing can fail.
if sys.platform == "linux":
    os.fsync = os.posix_fadvise = lambda *arguments: None

# The imports leave a million objects, which each collection would search again for cycles.
gc.freeze()
