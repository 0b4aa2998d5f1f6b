"""Checkpoints of random codes, laid out as each format's documents say. They share no code with the readers.

A writer takes N and K, and gives a module's tensors by their names, with the weight that they stand for.
"""

import json

import numpy as np
import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(fields, bits, places=None):
    """Along the last axis, from the lowest bits."""
    count = 32 // bits
    fields = np.pad(fields.numpy().astype(np.uint32), [(0, 0), (0, -fields.shape[1] % count)])
    packed = sum(
        fields[:, field::count] << np.uint32(bits * place) for place, field in enumerate(places or range(count))
    )
    return torch.from_numpy(packed.view(np.int32).copy())


def scales_of(*shape, bits=4):
    """With so few bits that every dtype holds a code times its scale."""
    return 2.0 ** -(torch.randint(0, 3, shape) + bits + 3)


def _integers(n, k, bits, group_size, symmetric, shuffled):
    groups = torch.arange(k) // (k if group_size == -1 else group_size)
    codes, scales = torch.randint(2**bits, (n, k)), scales_of(n, int(groups[-1]) + 1, bits=bits)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scales.shape)
    groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))] if shuffled else groups
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(n, k, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", meta=None, **_):
    codes, scales, zeros, groups, values = _integers(n, k, bits, group_size, sym, desc_act)
    if checkpoint_format == "gptq_v2":
        qzeros = words(zeros.T, bits)
    elif meta:
        qzeros = words(zeros.T, bits) - words(torch.ones_like(zeros.T), bits)
    else:
        qzeros = words((zeros.T - 1) % 2**bits, bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T.half(), "g_idx": groups.int()}
    return tensors, values


def awq(n, k, group_size=32, **_):
    codes, scales, zeros, _, values = _integers(n, k, 4, group_size, False, False)
    qweight, qzeros = (words(each.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, values


def fp8(n, k, weight_block_size=None, name="weight_scale_inv", scale_fmt=None, **_):
    codes, (rows, cols) = torch.randn(n, k).mul(8).to(torch.float8_e4m3fn), weight_block_size or (n, k)
    scales = scales_of(-(-n // rows), -(-k // cols))
    values = codes.float() * scales[torch.arange(n) // rows][:, torch.arange(k) // cols]
    scales = scales.to(torch.float8_e8m0fnu) if scale_fmt else scales if weight_block_size else scales.reshape(())
    return {"weight": codes, name: scales, "input_scale": torch.ones(1)}, values


def fp4(*shape, group_size=32):
    codes, scales = torch.randint(16, shape), scales_of(*shape[:-1], shape[-1] // group_size, bits=3)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    return packed, scales, E2M1[codes] * scales.repeat_interleave(group_size, -1)


def compressed_tensors(n, k, weights, format, **_):
    bits, group_size = weights["num_bits"], weights.get("group_size") or -1
    if weights.get("type") == "float" and bits == 8:
        block = weights.get("block_structure") or ((1, k) if weights["strategy"] == "channel" else None)
        return fp8(n, k, block, "weight_scale")
    if weights.get("type") == "float":
        packed, scales, values = fp4(n, k, group_size=group_size)
        if group_size == 32:
            return {"weight_packed": packed, "weight_scale": (scales.log2() + 127).byte()}, values
        scales = {"weight_scale": (scales * 512).to(torch.float8_e4m3fn), "weight_global_scale": torch.tensor([512.0])}
        return {"weight_packed": packed, **scales}, values
    symmetric, shuffled = weights.get("symmetric", True), weights.get("actorder") == "group"
    codes, scales, zeros, groups, values = _integers(n, k, bits, group_size, symmetric, shuffled)
    tensors = {"weight_scale": scales.bfloat16()} | ({"weight_g_idx": groups.int()} if shuffled else {})
    if format == "pack-quantized":
        tensors |= {"weight_packed": words(codes, bits), "weight_shape": torch.tensor([n, k])}
        return tensors | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}), values
    middle = 2 ** (bits - 1)
    return tensors | {"weight": (codes - middle).char(), "weight_zero_point": (zeros - middle).char()}, values


def save(folder, config, tensors, quantization_config=None):
    """In two files, so that a weight's tensors lie in both."""
    folder.mkdir(exist_ok=True)
    stated = {"quantization_config": quantization_config} if quantization_config else {}
    (folder / "config.json").write_text(json.dumps(config | stated))
    files = {key: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        own = {key: tensors[key].contiguous().clone() for key in files if files[key] == file}
        save_file(own, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
