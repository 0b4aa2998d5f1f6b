"""Pictures show the right numbers, in a terminal and as SVG."""

import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from tilewright.layouts import Layout, LayoutError, Swizzle, parse
from tilewright.layouts.atoms import fma, mma_sync, wgmma
from tilewright.layouts.draw import draw_atom, draw_banks, draw_layout, draw_swizzle, draw_threads
from tilewright.layouts.draw_picture import Cell, Panel, Picture
from tilewright.layouts.draw_tiling import draw_tiling
from tilewright.layouts.tiling import Tiling

SVG = "{http://www.w3.org/2000/svg}"


def labels(panel):
    return [[cell.label for cell in row] for row in panel.rows]


def printed(picture, **terminal):
    console = Console(file=io.StringIO(), **terminal)
    console.print(picture)
    return console.file.getvalue()


def test_a_layout_is_drawn_with_mode_0_down():
    assert str(draw_layout(parse("(2,3):(6,2)"))).splitlines() == [
        "(2,3):(6,2)",
        "",
        "Offsets",
        "    0  1  2",
        "0│  0  2  4",
        "1│  6  8 10",
    ]


def test_further_modes_become_panels():
    assert list(map(labels, draw_layout(parse("(1,2,2):(0,1@0,1@1)")).panels)) == [[["0", "1@0"]], [["1@1", "1@0+1@1"]]]


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_each_hardware_swizzle_spreads_a_column_over_all_banks(bits):
    _, banks = draw_swizzle(Swizzle(bits, 4, 3)).panels
    assert "no two rows" in banks.caption
    for column in zip(*labels(banks), strict=True):
        assert sorted(map(int, column)) == list(range(0, 32, 4))


def test_a_conflict_is_counted_but_a_broadcast_is_not():
    assert "up to 4 rows" in draw_banks(parse("(8,4):(64,16)")).panels[1].caption
    assert "no two rows" in draw_banks(parse("(8,4):(0,16)")).panels[1].caption


def test_an_atom_shows_each_operand_that_is_in_registers():
    accumulator, a, b = draw_atom(mma_sync()).panels
    assert labels(accumulator)[9][:4] == ["T4V2", "T4V3", "T5V2", "T5V3"]
    assert (labels(a)[8][9], labels(b)[7][15]) == ("T0V7", "T31V3")
    (accumulator,) = draw_atom(wgmma(256)).panels
    assert labels(accumulator)[63][255] == "T127V127"


def test_shared_and_unowned_elements_are_marked():
    assert labels(draw_threads(parse("(4,2):(0,1)"), (2, 2)).panels[0]) == [["T0V0+", "."], ["T0V1+", "."]]


@pytest.mark.parametrize(
    "tiling", [Tiling(wgmma(128), 256, 256, (2, 1)), Tiling(mma_sync(), 64, 32, (2, 2)), Tiling(fma(), 64, 64, (2, 1))]
)
def test_a_tiling_is_drawn_as_its_accumulator_deals_it_out(tiling):
    atom, (atoms, corner) = tiling.atom, draw_tiling(tiling).panels
    assert (len(atoms.rows) * atom.rows, len(atoms.rows[0]) * atom.cols) == (tiling.rows, tiling.cols)
    for row, line in enumerate(labels(atoms)):
        for column, label in enumerate(line):
            group, repeat = map(int, label[1:].split("R"))
            origin = tiling.accumulator(group * atom.threads, repeat * atom.values)
            assert origin == row * atom.rows + column * atom.cols * tiling.rows
    assert labels(corner) == [line[:16] for line in labels(draw_atom(atom).panels[0])[:16]]


def test_a_narrow_terminal_loses_no_cell():
    lines = printed(draw_layout(Layout((2, 50), (1000, 1))), width=30).splitlines()
    assert max(map(len, lines)) <= 30
    assert [int(word) for line in lines if line.startswith("1│") for word in line.split()[1:]] == [*range(1000, 1050)]


def test_colour_appears_only_in_a_terminal():
    picture = draw_layout(Layout((4, 4)))
    assert printed(picture, force_terminal=False) == f"{picture}\n"
    assert "48;2;" in printed(picture, force_terminal=True, color_system="truecolor", no_color=False)


def test_svg_holds_every_cell_inside_its_frame():
    picture = draw_atom(mma_sync())
    document = ElementTree.fromstring(picture.svg())
    drawn = [text.text for text in document.iterfind(f"{SVG}g/{SVG}text") if text.text.startswith("T")]
    assert drawn == [label for panel in picture.panels for line in labels(panel) for label in line]
    for box in document.iterfind(f"{SVG}g/{SVG}rect"):
        assert float(box.get("x")) + float(box.get("width")) < float(document.get("width"))
        assert float(box.get("y")) + float(box.get("height")) < float(document.get("height"))


def test_text_stays_text():
    text = "</text><b>[red]&"
    picture = Picture(text, (Panel(text, ((Cell(text, 0),),)),))
    assert list(ElementTree.fromstring(picture.svg()).itertext()).count(text) == 4
    assert printed(picture).count(text) == 3


@pytest.mark.parametrize(
    ("draw", "operands", "message"),
    [
        (draw_layout, "<(1000000000,1000000000):1>", "at most 16384 cells"),
        (draw_layout, f"<4:{2**64}>", "strides below"),
        (draw_layout, "<4:N@0>", "without symbols"),
        (draw_banks, "<4:1@0>", "integer strides"),
        (draw_threads, "<(4,2):1,(100000,100000)>", "at most 16384 cells"),
        (draw_threads, "<(4,2):1,(2,2)>", "reaches 7"),
        (draw_threads, "<8:1,(2,4)>", "thread, value"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, operands, message):
    operands = parse(operands)
    with pytest.raises(LayoutError, match=message):
        draw(*operands)


def test_the_manual_shows_what_is_drawn_today():
    shown = Path(__file__).parents[2] / "docs" / "swizzle.svg"
    assert shown.read_text(encoding="utf-8") == draw_swizzle(Swizzle(3, 4, 3)).svg()
