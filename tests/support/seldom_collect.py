"""Has Python look for cycles less often, which otherwise takes a quarter of the time that ComfyUI needs to start.

A server runs it as a node pack's prestartup script.
"""

import gc

gc.set_threshold(100_000)
