"""Tables of shapes, as people save them."""

import gzip
import json
import unicodedata

import pandas as pd
import pytest

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Major, Precision, Problem
from tilewright.tuner.workloads import Entry

ROWS = [
    {"group": "décodage", "m": 16, "n": 4096, "k": 14336, "dtype": "bf16", "count": 32},
    {"group": "préchargé", "m": 2048, "n": 768, "k": 4096, "dtype": "fp16", "count": 1200},
]
ENTRIES = [
    Entry(Problem.of(16, 4096, 14336), 32, "décodage"),
    Entry(Problem.of(2048, 768, 4096, "fp16"), 1200, "préchargé"),
]
FRAME = pd.DataFrame(ROWS)
CLEAN = FRAME.to_csv(index=False)
SHEET = (
    "\ufeffShapes of our model, by M, N and K;;;;;\r\n;;;;;\r\nGROUP;K;N;M;DType;Count\r\n\r\n"
    "décodage;14.336;4.096;16;BFloat16;32\r\n;;;;;\r\npréchargé;4096,0; 768 ;2 048;HALF;1,2E+03\r\n"
)
FORMS = {
    "clean": CLEAN,
    "spreadsheet": SHEET,
    "tabs in utf-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "excel's hint": "sep=,\n" + CLEAN,
    "thousands": CLEAN.replace("14336", '"14,336"').replace("bf16", "torch.bfloat16"),
    "with an index": FRAME.to_csv(),
    "markdown": "```\n{}\n|-|-|\n{}\n{}\n```".format(*(f"|{x}|".replace(",", "|") for x in CLEAN.split())),
    "header twice": CLEAN + CLEAN.partition("\n")[0],
    "total": CLEAN + "Total,2064,4864,18432,,1232\n",
    "comments": "# from Tuesday's run\n" + CLEAN + '# the "rest, later\n',
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "json": json.dumps(ROWS),
    "json with a bom": "\ufeff" + json.dumps(ROWS),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json columns": FRAME.to_json(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_one(read, form):
    assert list(read(FORMS[form])) == ENTRIES


@pytest.mark.parametrize("row", ["4,096;32,000;8;1,234.5", "4.096;32.000;8;1.234,5", "4 096;32 000;8;1\u00a0234,5"])
def test_a_tables_other_numbers_show_that_a_mark_is_for_thousands(read, row):
    assert list(read(f"m;n;k;time_us\n{row}")) == [Entry(Problem.of(4096, 32000, 8), time_us=1234.5)]


def test_what_was_not_read_is_noted(read):
    notes = read("name,m,n,k,dtpye\nup,8,8,8,fp16\nTotal,8,8,8,\n").notes
    assert notes == ["The total (line 3) was left out.", "The columns 'name', 'dtpye' were not read."]


@pytest.mark.parametrize("placeholder", ["n/a", "N/A", "#N/A", "NA", "-", "\u2014", "None", "null"])
def test_a_placeholder_in_an_optional_column_is_an_empty_cell(read, placeholder):
    table = "group,m,n,k,time_us,count,dtype,epilogue\nx,8,8,8,x,x,x,x\n,16,8,8,NaN,,,\n".replace("x", placeholder)
    assert list(read(table)) == [Entry(Problem.of(8, 8, 8), group=placeholder), Entry(Problem.of(16, 8, 8))]


def test_repeated_rows_are_merged(read):
    assert list(read("m,n,k,count,time_us\n8,8,8,3,2\n8,8,8,1,6\n")) == [Entry(Problem.of(8, 8, 8), 4, time_us=3.0)]


def test_settings_fill_only_what_a_row_leaves_open(read):
    workload = read("m,n,k,dtype,b_major\n8,8,8,,\n8,8,8,tf32,K\n", dtype=DType.FP16, b_major=Major.N)
    assert workload.problems == [
        Problem.of(8, 8, 8, "fp16", b_major="n"),
        Problem.of(8, 8, 8, "fp32", precision=Precision.TF32),
    ]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("m", "many", "m to be a whole number, but got 'many'"),
        ("m", "", "m to be a whole number"),
        ("m", "#DIV/0!", "m to be a whole number"),
        ("m", "n/a", "m to be a whole number"),
        ("n", "-4", "n to be a whole number"),
        ("n", "0", "n to be 1 or more"),
        ("k", "12.5", "k to be a whole number"),
        ("k", "32.000", "may be 32 or 32000"),
        ("k", "9999999999", "k between 0 and"),
        ("count", "NaN", "count to be a whole number"),
        ("dtype", "fp4", "a dtype"),
        ("a_major", "n", "a_major to be k or m"),
        ("epilogue", "softmax", "an epilogue among"),
        ("time_us", "-1", "time_us to be a positive number"),
        ("bias", "maybe", "bias to be true or false"),
        ("block_scaled", "maybe", "true or false"),
        ("block_scaled", "true", "FP8"),
        ("weight_format", "int3", "such as int4-g128"),
        ("weight_format", "int4-g48", "not 48"),
        ("b_dtype", "int8", "int8"),
        ("precision", "tf32", "fp32"),
        ("group", "a,b", "cells, but got"),
    ],
)
def test_a_bad_row_is_named_with_its_line(read, column, cell, message):
    good = {"m": "8", "n": "8", "k": "8"}
    good.setdefault(column, "")
    lines = ["A title", ",".join(good), ",".join(good.values()), "", ",".join((good | {column: cell}).values())]
    with pytest.raises(ArgumentError, match=f"given: line 5: .*{message}"):
        read("\n".join(lines))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "Expected a table"),
        ("m,n\n1,2\n", "Expected a table"),
        (CLEAN.encode("cp1252"), "line 2 is neither. Save it as UTF-8"),
        ("m,n,k\n", "at least one problem"),
        ("m,n,k,M\n1,2,3,4\n", "one column for m"),
        (b"PK\x03\x04rest", "Save the sheet as CSV"),
        ('[{"m": 1, "n": 2, "k": 3}, 7]', "item 2: Expected an object"),
        ('[{"m": 1,', "JSON, but it is damaged"),
        ('{"name": "x"}', "other JSON"),
    ],
    ids=range(9),
)
def test_a_file_with_no_table_says_so(read, content, message):
    with pytest.raises(ArgumentError, match=message):
        read(content)
