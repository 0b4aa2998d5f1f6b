"""The tables of the CUTLASS profiler, aiter, tritonbench and TraceLens."""

import pytest

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Precision, Problem
from tilewright.tuner.workloads import Entry
from tilewright.tuner.workloads.fusions import with_fusion

CUTLASS = """\
Problem,Provider,Operation,Status,m,n,k,A,B,C,D,alpha,beta,batch_count,cta_m,Runtime
1,CUTLASS,wide,success,256,512,64,bf16:row,bf16:column,void:row,bf16:row,1,0,1,128,0.02
1,CUTLASS,narrow,success,256,512,64,bf16:row,bf16:column,bf16:row,bf16:row,1,0,1,64,0.0125
1,CUTLASS,huge,error_not_supported,256,512,64,bf16:row,bf16:column,bf16:row,bf16:row,1,0,1,256,0
2,CUTLASS,wide,success,32,48,64,f16:column,f16:row,f32:row,f32:row,1,0,4,128,
3,CUTLASS,wide,success,32,48,64,e4m3:row,e5m2:column,bf16:row,bf16:row,1,0,1,128,
4,CUTLASS,wide,success,32,48,64,tf32:row,tf32:column,f32:row,f32:row,1,0,1,128,
"""


@pytest.mark.parametrize("report", ["", "  Status: Success\n" * 200 + "CSV Results:\n\n"], ids=["file", "printed"])
def test_cutlass_gives_each_problem_once_with_its_fastest_time(read, report):
    workload = read(report + CUTLASS)
    assert list(workload) == [
        Entry(Problem.of(256, 512, 64), time_us=12.5),
        Entry(Problem.of(32, 48, 64, "fp16", "m", "n", batch=4, out_dtype="fp32")),
        Entry(Problem.of(32, 48, 64, "e4m3", b_dtype="e5m2")),
        Entry(Problem.of(32, 48, 64, "fp32", precision=Precision.TF32)),
    ]
    assert workload.notes == []


@pytest.mark.parametrize(
    ("operands", "note"),
    [
        ("cf32:row,cf32:row,cf32:row,0", "dtype cf32"),
        ("s8:row,bf16:column,bf16:row,0", "int8 by bf16"),
        ("s8:nk32,s8:tk32,s32:row,0", "s8:nk32"),
        ("bf16:row,bf16:column,bf16:column,0", "Column-major outputs"),
        ("bf16:row,bf16:column,bf16:row,1", "beta"),
    ],
)
def test_what_cutlass_ran_and_we_do_not_is_noted(read, operands, note):
    workload = read(f"m,n,k,A,B,C,beta\n8,8,8,bf16:row,bf16:column,bf16:row,0\n8,8,8,{operands}\n")
    assert list(workload) == [Entry(Problem.of(8, 8, 8))]
    assert [note in each for each in workload.notes] == [True]


def test_b_is_the_batch_unless_it_stands_beside_a(read):
    assert read("B,M,N,K\n4,8,8,8\n").problems == [Problem.of(8, 8, 8, batch=4)]
    with pytest.raises(ArgumentError, match="line 2: Expected an operand such as bf16:row"):
        read("A,B,M,N,K\n1,4,8,8,8\n")


def fused(name, dtype="bf16", **rest):
    return with_fusion(Problem.of(16, 96, 64, dtype, **rest), name)


@pytest.mark.parametrize(
    ("columns", "cells", "problem"),
    [
        ("bias", "True", fused("bias")),
        ("bias", "False", Problem.of(16, 96, 64)),
        ("Bias", "96", fused("bias")),
        ("Bias", "", Problem.of(16, 96, 64)),
        ("bias,epilogue", "1,gelu", fused("bias_gelu")),
        ("bias,epilogue", "1,bias", fused("bias")),
        ("q_dtype_w", " torch.int8", fused("row_scales", "int8", out_dtype="bf16")),
        ("q_dtype_w,bias", "torch.float8_e4m3fn,True", fused("row_scales_bias", "e4m3")),
        ("dtype,q_dtype_w", "torch.float16,torch.float8_e4m3fnuz", fused("row_scales", "e4m3", out_dtype="fp16")),
        ("q_dtype_w", "torch.float16", Problem.of(16, 96, 64, "fp16")),
        ("dtype,outdtype,scaleAB", "torch.float8_e4m3fnuz,torch.bfloat16,True", fused("tensor_scales", "e4m3")),
        ("dtype,outdtype,scaleAB", "torch.bfloat16,torch.float32,False", Problem.of(16, 96, 64, out_dtype="fp32")),
    ],
)
def test_aiter_and_tritonbench_give_the_bias_and_the_weights_dtype(read, columns, cells, problem):
    workload = read(f"M,N,K,{columns}\n16,96,64,{cells}\n")
    assert workload.problems == [problem]
    assert len(workload.notes) == ("fnuz" in cells)


def test_a_weight_that_no_kernel_takes_is_left_out_by_name(read):
    workload = read("M,N,K,q_dtype_w\n16,96,64,torch.float4_e2m1fn_x2\n32,96,64,torch.int8\n")
    assert [problem.m for problem in workload.problems] == [32]
    assert "float4_e2m1fn_x2" in workload.notes[0]


def test_a_shape_may_be_one_tuple_in_any_order(read):
    workload = read("(M, K, N);aten-latency\n(16, 64, 96);0.01\naverage;0.01\n")
    assert workload.problems == [Problem.of(16, 96, 64)]


def test_tracelens_gives_majors_counts_and_times(read):
    workload = read(
        "name,param: M,param: N,param: K,param: bias,param: stride_A,param: stride_B,param: dtype_A_B,param: B,"
        "param: transpose,TB/s_mean,Kernel Time (µs)_mean,name_count\n"
        """aten::addmm,16,96,64,True,"(64, 1)","(1, 64)","('c10::Half', 'c10::Half')",1,"(True, False)",0.2,5.5,17\n"""
        """aten::bmm,16,96,64,False,"(1024, 1, 16)","(6144, 96, 1)","('float', 'float')",4,,0.2,7,2\n"""
        """aten::mm,16,96,64,False,None,None,"('c10::BFloat16', 'c10::BFloat16')",1,"(False, True)",0.2,,1\n"""
    )
    assert list(workload) == [
        Entry(fused("bias", "fp16"), 17, time_us=5.5),
        Entry(Problem.of(16, 96, 64, "fp32", "m", "n", batch=4), 2, time_us=7.0),
        Entry(Problem.of(16, 96, 64, "bf16", "m", "n")),
    ]
    assert workload.notes == []
