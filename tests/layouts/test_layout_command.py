"""`tilewright layout`, as a user calls it."""

import itertools
from xml.etree import ElementTree

import pytest

from tilewright.kernels.errors import ArgumentError
from tilewright.layouts.expressions import _FUNCTIONS
from tilewright.tuner.cli import main
from tilewright.tuner.commands.layout import layout


@pytest.mark.parametrize(
    ("arguments", "first_line", "shown"),
    [
        (["composition((4,8):(8,1), 8:2)"], "(2,4):(16,1)", "1│ 16 17 18 19"),
        (["make_layout(4:2, complement(4:2, 16))"], "(4,(2,2)):(2,(1,8))", "3│  6  7 14 15"),
        (["Swizzle(3,4,3)"], "Swizzle(3,4,3) on (8,8):(128,16)", "1│  4  0 12  8 20 16 28 24"),
        (["(8,8):(128,16)", "--swizzle", "1,4,3"], "Swizzle(1,4,3) on (8,8):(128,16)", "up to 4 rows"),
        (["mma_sync"], "m16n8k16: ((4,8),(2,2)):((32,1),(16,8))", "B (N by K), 8 x 16"),
        (["wgmma(8, 1)"], "m64n8k32: ((4,8,4),(2,2,1)):((128,1,16),(64,8,512))", "T127V3"),
        (["(2,2):(2,1)", "--tile", "2,2"], "(2,2):(2,1) on (2,2)", "1│ T0V1 T1V1"),
    ],
)
def test_drawing(capsys, arguments, first_line, shown):
    assert main(["layout", *arguments]) == 0
    output = capsys.readouterr().out
    assert output.splitlines()[0] == first_line
    assert shown in output


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        (["cosize(4:2)"], "7"),
        (["at(composition(tiler_to_layout((16,8)), mma_sync), (5,3))"], "9@0+3@1"),
        (["complement(N:X)"], "(X,1):(1,N*X)"),
        (["logical_divide(1000000:1, 1000)", "--no-draw"], "(1000,1000):(1,1000)"),
    ],
)
def test_a_result_without_a_picture_is_one_line(capsys, arguments, result):
    assert main(["layout", *arguments]) == 0
    assert capsys.readouterr().out == f"{result}\n"


def test_svg(tmp_path, capsys):
    assert main(["layout", "coalesce((2,2):(3,6))", "--svg", str(tmp_path / "a.svg")]) == 0
    assert capsys.readouterr().out == "4:3\n"
    assert list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())[-4:] == ["0", "3", "6", "9"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["(4,8):(1,"], "at character 10"),
        (["composition((5,3):(7,1), 7:1)"], "Cannot compose (5,3):(7,1) with 7:1"),
        (["composition(4:1)"], "composition(layout, tiler)"),
        (["print(1)"], "Unknown name 'print'"),
        (["size.__doc__"], "size(value)"),
        (["wgmma(12)"], "a multiple of 8"),
        (["(65536,65536):1"], "at most 16384 cells"),
        (["Swizzle(3,4,60)"], "at most 16384 cells"),
        (["8:1", "--swizzle", "3,4"], "Swizzle(bits, base, shift)"),
        (["8:1", "--swizzle", "3,4,3", "--tile", "2,4"], "got both"),
        (["size(8)", "--svg", "a.svg"], "8 is not drawn"),
        (["8:1", "--svg", "missing/a.svg"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["layout", *arguments]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert not list(tmp_path.glob("*.svg"))


@pytest.mark.parametrize("name", _FUNCTIONS)
def test_any_arguments_give_a_result_or_a_clear_error(capsys, name):
    values = [
        "4",
        "0",
        "_",
        "()",
        "(2,_)",
        "N",
        "F3",
        "1@1",
        "<2:1>",
        "(2,2):(1@0,1@1)",
        "4:F3",
        "N:2",
        "Swizzle(1,0,1)",
    ]
    for arguments in [*values, *map(",".join, itertools.product(values, repeat=2))]:
        try:
            layout(f"{name}({arguments})")
        except ArgumentError as error:
            print(error)
        assert capsys.readouterr().out.strip()
