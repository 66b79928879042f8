"""Invented pictures' texts, in the forms that Forge and Civitai give."""

import hashlib

SETTINGS = "Steps: 20, Sampler: Euler, CFG scale: 4, Seed: 3, Size: 512x512"
FORGE = (
    "a heron in reeds <lora:Their Name:0.7>\nNegative prompt: noisy <lora:grain:1>\n"
    f'{SETTINGS}, Hires prompt: "a bird <lora:Their Name:0.7>", ADetailer prompt: "a beak <lora:grain:0.4>", '
    'Lora hashes: "grain: 0123456789ab, Their Name: {hash}", Version: neo'
)
CIVITAI = (
    f"a heron in reeds\nNegative prompt: noisy\n{SETTINGS}, "
    'Civitai resources: [{"type":"checkpoint","modelVersionId":5},{RESOURCE,"weight":0.7}], Civitai metadata: {}'
)


def data_hash(path):
    """As A1111 writes it: the start of the SHA-256 of what follows the header."""
    content = path.read_bytes()
    return hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()[:12]
