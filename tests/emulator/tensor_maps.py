"""cuTensorMapEncodeTiled: its rules, and the 128 bytes that `cpp/copies.cpp` reads."""

import struct

from tilewright.kernels.errors import DriverError

_ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "tf32": 4, "int32": 4}  # the driver maps all else as bytes
_MAGIC = 0x7E4502


def encode(tensor_map, address, destination):
    extents, strides, box = tensor_map.extents, tensor_map.strides_bytes, tensor_map.box
    rank, element_bytes, swizzle = len(extents), _ELEMENT_BYTES.get(tensor_map.element, 1), tensor_map.swizzle_bytes
    rules = {
        "the map must be 64-byte aligned": destination % 64 == 0,
        "the rank must be 1 to 5, with a box side for each axis": 1 <= rank <= 5 and len(box) == rank,
        "every axis but the first must have a stride": len(strides) == rank - 1,
        "the address must be a multiple of 16": address % 16 == 0,
        "extents must be 1 to 2^32": all(1 <= extent <= 2**32 for extent in extents),
        "strides must be multiples of 16 below 2^40": all(0 <= step < 2**40 and step % 16 == 0 for step in strides),
        "box sides must be 1 to 256": all(1 <= side <= 256 for side in box),
        "the box's inner side must be a multiple of 16 bytes": box[0] * element_bytes % 16 == 0,
        "the swizzle must span 16, 32, 64 or 128 bytes": swizzle in (16, 32, 64, 128),
        "the box's inner side must fit the swizzle's span": swizzle == 16 or box[0] * element_bytes <= swizzle,
    }
    for rule, holds in rules.items():
        if not holds:
            raise DriverError(f"cuTensorMapEncodeTiled failed: {rule}, but got {tensor_map} at {address:#x}.")

    def padded(values):
        return (*values, *[1] * (5 - len(values)))

    sides = (*padded(extents), *padded((element_bytes, *strides)), *padded(box))
    return struct.pack("Q5Q5Q5I5I", address, *sides, rank, element_bytes, swizzle, tensor_map.element == "tf32", _MAGIC)
