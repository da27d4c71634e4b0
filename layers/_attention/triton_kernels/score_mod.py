"""A score's program (see `layers._attention.score_mod`) as a Triton function, with its derivatives by reverse mode.

A gradient for `learned` is added with atomics, so its last bits vary from run to run.
"""

import functools
from typing import Any

from layers._attention.triton_kernels import codegen, special
from layers._masks.predicate import instructions, operands_of

# For each operand, its adjoint from the result's adjoint g. The operands are a and b, and the result is y.
_ADJOINTS = {
    "cast": ["{g}"],
    "add": ["{g}", "{g}"],
    "sub": ["{g}", "-{g}"],
    "neg": ["-{g}"],
    "mul": ["{g} * {b}", "{g} * {a}"],
    "true_divide": ["{g} / {b}", "-{g} * {y} / {b}"],
    "remainder": ["{g}", "{g} * round_to_even(({y} - {a}) / {b})"],
    "fmod": ["{g}", "{g} * round_to_even(({y} - {a}) / {b})"],
    "pow": [
        "tl.where({b} == 0, 0.0, {g} * {b} * float_power({a}, {b} - 1))",
        "tl.where({a} == 0, 0.0, {g} * {y} * tl.log({a}))",
    ],
    "abs": ["tl.where({a} == 0, 0.0, tl.where({a} < 0, -{g}, {g}))"],
    "minimum": ["{g} * share_of_larger({b}, {a})", "{g} * share_of_larger({a}, {b})"],
    "maximum": ["{g} * share_of_larger({a}, {b})", "{g} * share_of_larger({b}, {a})"],
    "where": ["", "tl.where({a} != 0, {g}, 0.0)", "tl.where({a} != 0, 0.0, {g})"],
    "sqrt": ["{g} * 0.5 / {y}"],
    "exp": ["{g} * {y}"],
    "exp2": ["{g} * {y} * 0.6931471805599453"],
    "log": ["{g} / {a}"],
    "log2": ["{g} * 1.4426950408889634 / {a}"],
    "sin": ["{g} * tl.cos({a})"],
    "cos": ["-{g} * tl.sin({a})"],
    "tanh": ["{g} * (1 - {y} * {y})"],
    "sigmoid": ["{g} * {y} * (1 - {y})"],
    "erf": ["{g} * 1.1283791670955126 * tl.exp(-{a} * {a})"],
    **special.ADJOINTS,
}


@functools.cache
def generate(program: str) -> Any:
    """(score, b, h, q, k, m, tables, Learned, DLearned, ds) -> the new score, and its derivative for the old.

    q and k are a column and a row, in either order. With DLearned, q is the column, and the function also adds the
    gradient that follows from ds, which is that of the new score.
    """
    lines, moving, sides = instructions(program), set(), []  # type: list[Any], set[int], list[set[str]]
    for number, line in enumerate(lines):
        op, dtype, operands = line[0], line[1], operands_of(line)
        sides.append(({"q", "k"} if op == "score" else {op} & {"q", "k"}).union(*(sides[i] for i in operands)))
        if op == "lgamma" and moving & set(operands):
            raise NotImplementedError(
                "A GPU's kernels have no derivative for lgamma, so a score_mod cannot apply it to the score or to a "
                "learned tensor there. Apply it outside, or detach its argument."
            )
        if op in ("score", "learned") or (op in _ADJOINTS and "float" in dtype and moving & set(operands)):
            moving.add(number)
    values, code = codegen.translate(program, moving)
    names = [x.to("float32") for x in values]
    body, terms, scatters = [line for each in code for line in each], {len(lines) - 1: ["one"]}, []
    body += ["one = tl.full([], 1, tl.float32)", "slope = one - one"]
    for number in sorted(moving, reverse=True):
        if number not in terms:
            continue
        op, operands, g = lines[number][0], operands_of(lines[number]), f"g{number}"
        body.append(f"{g} = {' + '.join(terms[number])}")
        if op == "score":
            body.append(f"slope = {g}")
        elif op == "learned":
            by = ", ".join(str(side in sides[number]) for side in "qk")
            scatters.append(f"    add_at(DLearned, {values[operands[0]].name}, times(ds, {g}), {by})")
        else:
            known = {"g": g, "y": names[number], **{name: names[i] for name, i in zip("ab", operands, strict=False)}}
            for i, adjoint in zip(operands, _ADJOINTS[op], strict=True):
                terms.setdefault(i, []).append(adjoint.format(**known))
    body += ["if DLearned is not None:", *scatters] if scatters else []
    body.append(f"return tl.broadcast({names[-1]}, score)[0], slope")
    return codegen.define("score, b, h, q, k, m, tables, Learned, DLearned, ds", body)
