"""Compression: the ranks send a short message in place of a gradient, and make up for it later."""

from course_lib.compression.compressor import Compressor
from course_lib.compression.feedback import as_twins
from course_lib.compression.plain import (
    power_sgd_mean,
    quantized_mean,
    simulated_power_sgd_mean,
    simulated_quantized_mean,
    simulated_top_k_mean,
    top_k_mean,
)
from course_lib.compression.power_sgd import PowerSGD
from course_lib.compression.quantize import Quantize
from course_lib.compression.top_k import TopK

__all__ = [
    "Compressor",
    "PowerSGD",
    "Quantize",
    "TopK",
    "as_twins",
    "power_sgd_mean",
    "quantized_mean",
    "simulated_power_sgd_mean",
    "simulated_quantized_mean",
    "simulated_top_k_mean",
    "top_k_mean",
]
