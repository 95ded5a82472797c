"""The peak FLOPs of GPUs, which MFU is a share of."""

import re
from typing import Literal

Arithmetic = Literal["fp32", "tf32", "fp16", "bf16"]

_COLUMNS: tuple[Arithmetic, ...] = ("fp32", "tf32", "fp16", "bf16")

# The makers' figures in TFLOPs a second, for dense matrices with sums in fp32. Those with sparsity are twice as high.
# A pattern must match the whole name: a laptop's chip or a MIG slice is slower than the card that it is named after.
_PEAK_TERAFLOPS: dict[str, tuple[float, float, float, float | None]] = {
    r"T4": (8.1, 8.1, 65, None),
    r"V100-SXM2-\d+GB": (15.7, 15.7, 125, None),
    r"V100-PCIE-\d+GB": (14, 14, 112, None),
    r"A[18]00(-SXM4-\d+GB|-PCIE-\d+GB| \d+GB PCIe)": (19.5, 156, 312, 312),
    r"A10": (31.2, 62.5, 125, 125),
    r"A30": (10.3, 82, 165, 165),
    r"A40": (37.4, 74.8, 149.7, 149.7),
    r"RTX A6000": (38.7, 77.4, 154.8, 154.8),
    r"L4": (30.3, 60, 121, 121),
    r"L40": (90.5, 90.5, 181, 181),
    r"L40S": (91.6, 183, 362, 362),
    r"H100 80GB HBM3|H800|H200|GH200 \d+GB": (66.9, 494.7, 989.4, 989.4),
    r"H[18]00 PCIe": (51.2, 378, 756, 756),
    r"H[12]00 NVL": (60, 417.5, 835.5, 835.5),
    r"B200": (75, 1125, 2250, 2250),
    r"GeForce RTX 3090": (35.6, 35.6, 71, 71),
    r"GeForce RTX 4090": (82.6, 82.6, 165.2, 165.2),
    r"GeForce RTX 5090": (104.8, 104.8, 209.5, 209.5),
    r"Instinct MI300X": (163.4, 653.7, 1307.4, 1307.4),
}


def peak_flops(gpu_name: str, arithmetic: Arithmetic) -> float | None:
    """Return a GPU's peak FLOPs a second, or None if the card is unknown or lacks that arithmetic."""
    card = re.sub(r"^(NVIDIA |Tesla |AMD )+", "", gpu_name)
    for pattern, row in _PEAK_TERAFLOPS.items():
        if re.fullmatch(pattern, card):
            teraflops = row[_COLUMNS.index(arithmetic)]
            return teraflops and teraflops * 1e12
    return None
