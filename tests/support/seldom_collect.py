"""Has Python look for cycles less often, since each search holds up ComfyUI's imports.

A server runs it as a node pack's prestartup script.
"""

import gc

gc.set_threshold(100_000)
