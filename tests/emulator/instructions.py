"""The PTX that the emulator knows, and the C++ that each instruction becomes.

A key is a pattern over the opcode and the kinds of its operands: `r` is a register or a literal, `v` a {vector}, `a` an
[address], `t` a [tensor map, {coordinates}] and `_` the sink. In a value, {0}, {1}... are the operands.
"""

import re

from emulator.errors import EmulationError

# Memory ordering and cache policy change nothing on a machine that runs one thread at a time.
_IGNORED = re.compile(
    r"\.(sync|aligned|uni|weak|volatile|relaxed|acquire|release|acq_rel|sc|cta|gpu|sys|ca|cg|cs|cv|wb|wt|nc|ftz|tile"
    r"|L[12]::\w+|mbarrier::complete_tx::bytes|bulk_group)(?=\.|$)|::cta|(?<!^barrier)\.cluster"
)
# What a template calls lives in `ptx`, where a kernel's own names cannot hide it. CUDA's builtins start with "::".
_NAME = re.compile(r"(?<![\w:\"])(?!goto)[a-zA-Z]\w*(?=[(<]|::|>\()")
_SPACE = r"(?:\.(?P<space>global|shared|shared_cluster))?"
_SHARED = r"\.(?P<space>shared|shared_cluster)"
_INTEGER = r"(?P<type>[bus](?:16|32|64))"
_WGMMA = r"wgmma.mma_async.m64n(?P<n>\d+)k(?P<k>\d+).[fs]32.(?P<a>\w+).(?P<b>\w+)"
_WGMMA_CALL = "wgmma({n}, {k}, Type::{a}, Type::{b}, {0}, {1}, {2}, {3}"

_INSTRUCTIONS = {
    # Registers
    r"mov.\w+ r,r": "{0} = {1}",
    r"mov.b32 r,v": "{0} = join(2, {1})",
    r"mov.b64 r,v": "{0} = join(4, {1})",
    r"mov.b32 v,r": "split(2, {0}, {1})",
    r"mov.b64 v,r": "split(4, {0}, {1})",
    r"selp.\w+ r,r,r,r": "{0} = {3} ? {1} : {2}",
    rf"setp.eq.{_INTEGER} r,r,r": "{0} = {type}({1}) == {type}({2})",
    rf"setp.ne.{_INTEGER} r,r,r": "{0} = {type}({1}) != {type}({2})",
    rf"setp.lt.{_INTEGER} r,r,r": "{0} = {type}({1}) < {type}({2})",
    rf"add.{_INTEGER} r,r,r": "{0} = {1} + {2}",
    r"prmt.b32 r,r,r,r": "{0} = __byte_perm({1}, {2}, {3})",
    r"lop3.b32 r,r,r,r,r": "{0} = lop3({1}, {2}, {3}, {4})",
    r"bra r": "goto {0}",
    r"trap": "__trap()",
    # Numbers
    r"cvt.f32.(?P<type>bf16|f16) r,r": "{0} = bits(widen(Type::{type}, {1}))",
    r"cvt.rn.(?P<type>bf16|f16).f32 r,r": "{0} = narrow(Type::{type}, real({1}))",
    r"cvt.rn.(?P<type>bf16|f16)x2.f32 r,r,r": "{0} = narrow_pair(Type::{type}, real({1}), real({2}))",
    r"cvt.rn.satfinite.(?P<type>e4m3|e5m2)x2.f32 r,r,r": "{0} = narrow_pair(Type::{type}, real({1}), real({2}))",
    r"mul.rn.(?P<type>bf16|f16)x2 r,r,r": "{0} = multiply_pairs(Type::{type}, {1}, {2})",
    r"fma.rn.bf16x2 r,r,r,r": "{0} = fma_pairs(Type::bf16, {1}, {2}, {3})",
    r"sub.rn.(?P<type>bf16|f16)x2 r,r,r": "{0} = subtract_pairs(Type::{type}, {1}, {2})",
    r"cvt.rna.tf32.f32 r,r": "{0} = round_to_tf32({1})",
    r"ex2.approx.f32 r,r": "{0} = bits(::exp2f(real({1})))",
    r"lg2.approx.f32 r,r": "{0} = bits(::log2f(real({1})))",
    r"tanh.approx.f32 r,r": "{0} = bits(::tanhf(real({1}))) & ~0xFFFu",  # the hardware's has 11 good bits
    r"rcp.approx.f32 r,r": "{0} = bits(1 / real({1}))",
    r"div.full.f32 r,r,r": "{0} = bits(real({1}) / real({2}))",
    r"sqrt.approx.f32 r,r": "{0} = bits(::sqrtf(real({1})))",
    r"rsqrt.approx.f32 r,r": "{0} = bits(::rsqrtf(real({1})))",
    r"(?P<which>min|max).NaN.f32 r,r,r": "{0} = bits(keeping_nan(f{which}f, real({1}), real({2})))",
    # Loads and stores
    rf"ld{_SPACE}.[bufs](?P<bits>32|64) r,a": "load(Space::{space}, {1}, {bits} / 8, {{&{0}}})",
    rf"ld{_SPACE}.[bu](?P<bits>8|16) r,a": "{0} = 0, load(Space::{space}, {1}, {bits} / 8, {{&{0}}})",
    rf"ld{_SPACE}.v[24].[bufs](?P<bits>\d+) v,a": "load(Space::{space}, {1}, {bits} / 8, {0})",
    rf"st{_SPACE}.[bufs](?P<bits>\d+) a,r": "store(Space::{space}, {0}, {bits} / 8, {{&{1}}})",
    rf"st{_SPACE}.v[24].[bufs](?P<bits>\d+) a,v": "store(Space::{space}, {0}, {bits} / 8, {1})",
    rf"atom{_SPACE}.add.{_INTEGER} r,a,r": "{0} = ::atomicAdd(cell<{type}>(Space::{space}, {1}), {2})",
    rf"atom{_SPACE}.exch.{_INTEGER} r,a,r": "{0} = ::atomicExch(cell<{type}>(Space::{space}, {1}), {2})",
    rf"red{_SPACE}.add.{_INTEGER} a,r": "::atomicAdd(cell<{type}>(Space::{space}, {0}), {1})",
    r"mapa.shared_cluster.u32 r,r,r": "{0} = mapa({1}, {2})",
    r"ldmatrix(?:.m8n8|.x[124]|(?P<trans>.trans))+.shared.b16 v,a": ("move_matrices(true, {trans}, {1}, {0})"),
    r"stmatrix(?:.m8n8|.x[124]|(?P<trans>.trans))+.shared.b16 a,v": ("move_matrices(false, {trans}, {0}, {1})"),
    r"prefetch(.global|.L2|.global.L2)? a": "",
    r"prefetch.tensormap a": "prefetch_map({0})",
    # Asynchronous copies
    r"cp.async.shared.global a,a,r": "cp_async({0}, {1}, {2}, {2})",
    r"cp.async.shared.global a,a,r,r": "cp_async({0}, {1}, {2}, {3})",
    r"cp.async.mbarrier.arrive.noinc.shared.b64 a": "cp_async_arrive({0})",
    r"cp.async.commit_group": "cp_async_commit()",
    r"cp.async.wait_group r": "cp_async_wait({0})",
    r"cp.async.wait_all": "cp_async_commit(), cp_async_wait(0)",
    r"cp.async.bulk.tensor.\dd.shared(_cluster)?.global a,t,a": "tma_load({0}, {1}, {2})",
    r"cp.async.bulk.tensor.\dd.shared_cluster.global.multicast_cluster a,t,a,r": "tma_multicast({0}, {1}, {2}, {3})",
    r"cp.async.bulk.tensor.\dd.global.shared t,a": "tma_store({0}, {1})",
    r"cp.async.bulk.prefetch.tensor.\dd.L2.global t": "tma_prefetch({0})",
    r"cp.async.bulk.prefetch.L2.global a,r": "",
    r"cp.async.bulk.shared(_cluster)?.(?P<space>global|shared) a,a,r,a": (
        "bulk_load({0}, Space::{space}, {1}, {2}, {3})"
    ),
    r"cp.async.bulk.shared_cluster.global.multicast_cluster a,a,r,a,r": "bulk_multicast({0}, {1}, {2}, {3}, {4})",
    r"cp.async.bulk.commit_group": "bulk_commit()",
    r"cp.async.bulk.wait_group(?P<read>.read)? r": "bulk_wait({0}, {read})",
    r"st.async.shared_cluster.[bufs](?P<bits>\d+) a,r,a": "st_async({0}, {bits} / 8, {{&{1}}}, {2})",
    r"st.async.shared_cluster.v[24].[bufs](?P<bits>\d+) a,v,a": "st_async({0}, {bits} / 8, {1}, {2})",
    # Synchronisation
    r"mbarrier.init.shared.b64 a,r": "mbarrier_init({0}, {1})",
    rf"mbarrier.arrive{_SHARED}.b64 [_r],a": "mbarrier_update(Space::{space}, {1}, 1, 0)",
    rf"mbarrier.arrive{_SHARED}.b64 [_r],a,r": "mbarrier_update(Space::{space}, {1}, {2}, 0)",
    rf"mbarrier.arrive.expect_tx{_SHARED}.b64 [_r],a,r": "mbarrier_update(Space::{space}, {1}, 1, {2})",
    rf"mbarrier.expect_tx{_SHARED}.b64 a,r": "mbarrier_update(Space::{space}, {0}, 0, {1})",
    r"mbarrier.(try|test)_wait.parity.shared.b64 r,a,r(,r)?": "{0} = mbarrier_try_wait({1}, {2})",
    r"bar(rier)? r": "named_barrier({0}, 0, true)",
    r"bar(rier)? r,r": "named_barrier({0}, {1}, true)",
    r"bar(rier)?.arrive r,r": "named_barrier({0}, {1}, false)",
    r"bar.warp r": "__syncwarp({0})",
    r"barrier.cluster.arrive": "cluster_arrive()",
    r"barrier.cluster.wait": "cluster_wait()",
    r"elect _,r,r": "{1} = elect({2}) == lane()",
    r"elect r,r,r": "{0} = elect({2}), {1} = {0} == lane()",
    r"fence.proxy.async(.shared|.shared_cluster)?": "fence_proxy_async()",
    r"fence(.mbarrier_init|.proxy.async.global)?|membar(.gl)?": "",
    r"griddepcontrol.wait": "wait_for_earlier_grids()",
    r"griddepcontrol.launch_dependents": "",
    r"setmaxnreg.dec.u32 r": "setmaxnreg({0}, false)",
    r"setmaxnreg.inc.u32 r": "setmaxnreg({0}, true)",
    r"nanosleep.u32 r": "poll()",
    # Tensor cores
    r"wgmma.fence": "__syncwarp()",
    r"wgmma.commit_group": "wgmma_commit()",
    r"wgmma.wait_group r": "wgmma_wait({0})",
    rf"{_WGMMA} v,[rv],r,r": _WGMMA_CALL + ")",
    rf"{_WGMMA} v,[rv],r,r,r,r": _WGMMA_CALL + ", {4} * {5})",
    rf"{_WGMMA} v,v,r,r,r,r,r": _WGMMA_CALL + ", {4} * {5}, false, {6})",
    rf"{_WGMMA} v,r,r,r,r,r,r,r": _WGMMA_CALL + ", {4} * {5}, {6}, {7})",
    r"mma.m(?P<m>8|16)n8k(?P<k>\d+).row.col.(f32|s32|f64).(?P<a>\w+).(?P<b>\w+).(f32|s32|f64) v,v,v,v": (
        "mma({m}, {k}, Type::{a}, Type::{b}, {0}, {1}, {2}, {3})"
    ),
    r"mma.m16n8k128.row.col.s32.b1.b1.s32.and.popc v,v,v,v": "mma_bits({0}, {1}, {2}, {3})",
}


def to_cpp(opcode, kinds, operands):
    if ".L2::cache_hint" in opcode:
        kinds, operands = kinds[:-1], operands[:-1]
    form = f"{_IGNORED.sub('', opcode).replace('::', '_')} {','.join(kinds)}".strip()
    for pattern, template in _INSTRUCTIONS.items():
        if found := re.fullmatch(pattern, form):
            parts = found.groupdict()
            flags = {name: int(bool(parts.get(name))) for name in ("trans", "read")}
            code = template.format(*operands, **parts | flags | {"space": parts.get("space") or "generic"})
            may_spin = re.match(r"ld.*\.(acquire|relaxed|volatile)", opcode)
            return _NAME.sub(r"ptx::\g<0>", f"poll(), {code}" if may_spin else code)
    raise EmulationError(f"The emulator has no instruction `{opcode}` with operands of kinds ({', '.join(kinds)}).")
