"""The parts of a program that one of torch's products can do itself, and what is left of the program then."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from tilewright.kernels.epilogue.program import Program, Step, Term

# `alpha * acc + beta * c` as the tracer writes it, and which input each term is.
_ADDMM_STEPS = {
    "add acc0 in0": ("c",),
    "mul acc0 in0,add t0 in1": ("alpha", "c"),
    "mul in0 in1,add t0 acc0": ("c", "beta"),
    "mul acc0 in0,mul in1 in2,add t0 t1": ("alpha", "c", "beta"),
}


def addmm_terms(program: Program) -> tuple[str, ...]:
    """The name of each input, if the whole program is `torch.addmm`'s."""
    is_last_step = program.results == (f"t{len(program.steps) - 1}",)
    return _ADDMM_STEPS.get(",".join(map(str, program.steps)), ()) if is_last_step else ()


def does_nothing(program: Program) -> bool:
    return program.results == ("acc0",)


@lru_cache(maxsize=256)
def addends(program: Program) -> list[tuple[int, Program]]:
    """Each input that is added to the accumulator before any other operation, with the program less that step."""
    found: list[tuple[int, Program]] = []
    uses, latest = _uses(program), "acc0"
    for name, step in program.named_steps:
        added = [term for term in step.terms if term in program.input_names and uses[term] == 1]
        if program.accumulators == 1 and step.op == "add" and latest in step.terms and uses[latest] == 1 and added:
            found.append((program.input_names.index(str(added[0])), _skipping(program, {name: latest})))
            latest = name
    return found


@lru_cache(maxsize=256)
def factors(program: Program) -> tuple[tuple[int, ...], Program]:
    """The two inputs whose product the program first multiplies the accumulator by, if it does, and the rest of it."""
    uses = _uses(program)
    match program.steps[:2]:
        case [Step("mul", (str(left), str(right))), Step("mul", ("t0", "acc0") | ("acc0", "t0"))]:
            if "acc0" not in (left, right) and all(uses[name] == 1 for name in (left, right, "t0", "acc0")):
                places = (program.input_names.index(left), program.input_names.index(right))
                return places, _skipping(program, {"t0": "acc0", "t1": "acc0"})
    return (), program


def _uses(program: Program) -> Counter[Term]:
    return Counter([*program.results, *(term for step in program.steps for term in step.terms)])


def _skipping(program: Program, skipped: Mapping[str, str]) -> Program:
    """The program without some steps, each replaced by an earlier value."""
    renamed: dict[Term, Term] = {}
    steps: list[Step] = []
    for name, step in program.named_steps:
        if name in skipped:
            renamed[name] = renamed.get(skipped[name], skipped[name])
        else:
            renamed[name] = f"t{len(steps)}"
            steps.append(Step(step.op, tuple(renamed.get(term, term) for term in step.terms)))
    return replace(program, steps=tuple(steps), results=tuple(renamed.get(term, term) for term in program.results))
