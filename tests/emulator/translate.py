"""Preprocessed CUDA to C++: `asm` statements become calls, and shared memory a pointer."""

import re

from emulator.errors import EmulationError
from emulator.instructions import to_cpp

_STRING = r'"(?:\\.|[^"\\])*"'
_ASM = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\[\];")
_GRID_CONSTANT = re.compile(r"(?:const\s+__grid_constant__|__grid_constant__\s+const)\s+(\w+)")
_LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\s*\(")
_REGISTER_TYPES = {"h": "b16", "r": "b32", "f": "b32", "l": "b64", "d": "b64", "n": "b64"}  # registers hold bare bits


def translate(source):
    macros = "".join(
        f"#define {name} (({kind}*)ptx::shared_base())\n" for kind, name in _DYNAMIC_SHARED.findall(source)
    )
    source = _GRID_CONSTANT.sub(r"const \1&", _DYNAMIC_SHARED.sub("", source))
    if "__shared__" in source:
        raise EmulationError("The emulator has only dynamic shared memory.")
    bounds = _LAUNCH_BOUNDS.search(source)
    limits = ",".join(_split(source, bounds.end(), ",")[0]) if bounds else "1024"
    pieces, position = [], 0
    while found := _ASM.search(source, position):
        sections, end = _split(source, found.end(), ":")
        pieces += [source[position : found.start()], _statement(*sections[:3])]
        position = end
    return f"{macros}{''.join(pieces)}{source[position:]}\nDESCRIBE_MODULE({limits})\n"


def _split(text, start, separator):
    """The parts between top-level separators up to the bracket that closes at this depth, and the place after it."""
    parts, depth = [], 0
    for token in re.compile(rf"{_STRING}|[][(){{}}{separator}]|$").finditer(text, start):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}", ""))
        if depth < 0 or (depth == 0 and token[0] == separator):
            parts.append(text[start : token.start()].strip())
            start = token.end()
        if depth < 0:
            return parts, start
    raise EmulationError(f"Unbalanced brackets in `{text[start : start + 80]}`.")


def _items(text):
    return [item for item in _split(text, 0, ",")[0] if item]


def _statement(template, outputs="", inputs=""):
    ptx = re.sub(r"\\[nt]", " ", "".join(piece[1:-1] for piece in re.findall(_STRING, template)))
    if not ptx.strip():  # it only constrains the compiler
        return "(void)0"
    block = _Block()
    for index, binding in enumerate(_items(outputs) + _items(inputs)):
        block.bind(f"_{index}", binding)
    for line in ptx.split(";"):
        block.add(line)
    return block.code()


class _Block:
    """One `asm` statement. Its own registers and labels are prefixed with an underscore, as its operands are."""

    def __init__(self):
        self.labels, self.registers, self.lines = [], [], []

    def bind(self, name, binding):
        written, letter, value = re.fullmatch(r'"([=+]?)&?(\w)"\s*(\(.*\))', binding, re.DOTALL).groups()
        kind = f"ptx::{_REGISTER_TYPES[letter]}"
        if written:
            self.registers.append(f"{kind}& {name} = ({kind}&){value};")
        else:
            as_bits = {"f": "__float_as_uint", "d": "__double_as_longlong"}.get(letter, "")
            self.registers.append(f"{kind} {name} = ({kind}){as_bits}{value};")

    def add(self, line):
        line = line.lstrip("{} ").rstrip()
        if label := re.match(r"(\w+)(?:%=)?:(?!:)", line):
            self.labels.append(f"__label__ _{label[1]};")
            self.lines.append(f"_{label[1]}:;")
            self.add(line[label.end() :])
        elif declaration := re.fullmatch(r"\.reg\s*\.\w+\s+(.*)", line):
            self.registers += [f"ptx::b64 {self.scalar(name)} = 0;" for name in _items(declaration[1])]
        elif line:
            negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", line).groups()
            operands = [self.operand(item) for item in _items(rest.replace("|", ","))]
            code = to_cpp(opcode, [kind for kind, _ in operands], [text for _, text in operands])
            condition = f"if ({negated}{self.scalar(guard)}) " if guard else ""
            self.lines.append(f'{condition}{{ ptx::executing("{opcode}"); {code}; }}')

    def operand(self, text):
        if text.startswith("{"):
            return "v", "{" + ", ".join(f"&{self.scalar(item)}" for item in _items(text[1:-1])) + "}"
        if text.startswith("["):
            address, *coordinates = _items(text[1:-1])
            if coordinates:
                return "t", f"{self.scalar(address)}, {self.operand(coordinates[0])[1]}"
            return "a", " + ".join(self.scalar(term.strip()) for term in address.split("+"))
        return "_" if text == "_" else "r", self.scalar(text)

    def scalar(self, text):
        if re.match(r"-?\d", text):  # a literal gets a register, so that every operand has an address
            name = f"_literal{len(self.registers)}"
            self.registers.append(f"ptx::b64 {name} = {re.sub('^0[fd]', '0x', text)};")
            return name
        if text.startswith("%%"):
            return f'ptx::special_register("{text[2:]}")'
        return "_" + text.removesuffix("%=").lstrip("%")

    def code(self):
        return f"do {{ {' '.join(self.labels + self.registers)} {' '.join(self.lines)} }} while (0)"
