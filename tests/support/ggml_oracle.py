"""ggml's own encoders, from the libggml-python wheel."""

import ctypes
import importlib.metadata

import gguf
import numpy


def ggml_encoded(weight, label):
    """The bytes of a float32 matrix in a type such as q4_k."""
    wheel = importlib.metadata.distribution("libggml-python")
    library = ctypes.CDLL(str(next(file for file in wheel.files if file.name == "libggml-base.so").locate()))
    kind = gguf.GGMLQuantizationType[label.upper()]
    out = numpy.empty(gguf.quant_shape_to_byte_shape(tuple(weight.shape), kind), numpy.uint8)
    pointers = map(ctypes.c_void_p, (weight.data_ptr(), out.ctypes.data))
    library.ggml_quantize_chunk(int(kind), *pointers, *map(ctypes.c_int64, (0, *weight.shape)), None)
    return out
