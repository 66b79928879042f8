"""The models that Weightloom knows: one file each, and one entry here."""

from .anima import ANIMA, ANIMA_ADAPTER
from .flux_vae import FLUX_VAE
from .qwen3 import QWEN3
from .t5 import T5, UMT5
from .wan_animate import WAN_ANIMATE_2
from .wan_vae import WAN_21_VAE, WAN_22_VAE
from .z_image import MING_IMAGE, Z_IMAGE
from .z_image_control import Z_IMAGE_CONTROL

# In the order that they are preferred when a file holds several and nobody says which.
FAMILIES = (
    ANIMA,
    Z_IMAGE,
    MING_IMAGE,
    WAN_ANIMATE_2,
    Z_IMAGE_CONTROL,
    ANIMA_ADAPTER,
    QWEN3,
    T5,
    UMT5,
    WAN_21_VAE,
    WAN_22_VAE,
    FLUX_VAE,
)
