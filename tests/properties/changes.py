"""Small changes to a block's source. Each takes the block, `pick`, and the values of a run, and edits the block.

Some leave the meaning alone, some change it, and some give a program that eager rejects.
"""

import re

import torch

_OPERATORS = [" + ", " - ", " * ", " / "]
_SIBLINGS = [
    ("mean", "sum", "amax"),
    ("rsqrt", "sqrt", "reciprocal"),
    ("cat", "stack"),
    ("log_softmax", "softmax"),
    ("logsumexp", "amax"),
    ("True", "False"),
    ("square", "abs"),
    ("exp", "sign", "floor"),
    _OPERATORS,
]


def _replace(block, pick, pattern, choices):
    """Replaces one match of `pattern`, right of an assignment, with one of `choices(text, line number)`."""
    found = [
        (i, match)
        for i, line in enumerate(block.lines)
        for match in re.finditer(pattern, line)
        if match.start() > line.find(" = ") + 2
    ]
    if found:
        i, match = pick(found)
        if others := [other for other in choices(match[0], i) if other != match[0]]:
            block.lines[i] = match.string[: match.start()] + pick(others) + match.string[match.end() :]


def _made_at(block, name):
    """The number of the last line that assigns `name`, or -1 for an input."""
    return max((i for i, line in enumerate(block.lines) if re.search(rf"\b{name} = ", line)), default=-1)


def _value(block, pick, values):
    used = "\n".join(block.lines)
    tensors = [name for name, x in values.items() if isinstance(x, torch.Tensor) and re.search(rf"\b{name}\b", used)]
    return pick(tensors[::-1])


def _insert(block, pick, name, statement, soon=False):
    """Puts `statement` after the line that makes `name`: at once, a little later, or last."""
    block.lines.insert(_made_at(block, name) + 1 + (0 if soon else pick([0, 1, 2, 3, 5, 8, 1000])), statement)


def _passing_through(*expressions):
    """All later readers of a value, or only some, get an expression of it instead."""

    def change(block, pick, values):
        name = _value(block, pick, values)
        _insert(block, pick, name, f"{name} = {pick(expressions).format(name)}", soon=pick([True, True, False]))

    return change


def axis(block, pick, values):
    _replace(block, pick, r"(?<![\w.])-?\d+(?![\w.])", lambda *_: ["-1", "-2", "0", "1", "2", "3", "4", "8"])


def constant(block, pick, values):
    _replace(
        block, pick, r"\d+\.\d+|\bnumber\d+", lambda *_: ["0.0", "1.0", "0.25", "2", "(-0.5)", "(-1)", "torch.inf"]
    )


def operand(block, pick, values):
    def alike(name, line):
        like = values.get(name)
        shapes = [getattr(like, "shape", None), getattr(like, "shape", ())[-1:]]
        return [n for n, x in values.items() if getattr(x, "shape", 0) in shapes and _made_at(block, n) < line][::-1]

    _replace(block, pick, r"\b(v|x|weight|table)\d+\b", alike)


def operation(block, pick, values):
    pattern = "|".join(re.escape(w) if w in _OPERATORS else rf"\b{w}\b" for group in _SIBLINGS for w in group)
    _replace(block, pick, pattern, lambda word, _: next(group for group in _SIBLINGS if word in group))


def operand_order(block, pick, values):
    _replace(block, pick, r"\b[a-z]+\d+(, | [-+*/@] )[a-z]+\d+\b", lambda text, _: [_swapped(text)])


def _swapped(text):
    return "".join(re.split(r"(, | [-+*/@] )", text)[::-1])


def line_order(block, pick, values):
    """Moves a line down to just before its first reader."""
    i = pick(range(len(block.lines)))
    name = block.lines[i].partition(" ")[0]
    readers = (j for j, line in enumerate(block.lines) if j > i and re.search(rf"\b{re.escape(name)}\b", line))
    block.lines.insert(next(readers, i + 1) - 1, block.lines.pop(i))


def hook(block, pick, values):
    name = _value(block, pick, values)
    _insert(block, pick, name, f"{name}.register_hook(doubled)")


def write(block, pick, values):
    name = _value(block, pick, values)
    writes = ["{0}.mul_(2)", "{0}[..., 1] = 0", "{0}[0].add_(1)", "{0} += 1", "{0}.detach().neg_()", "{0}.data.mul_(2)"]
    writes += ["torch.ops.coda_tests.lower({0}.detach())", "quietly_lower({0})", "torch._foreach_zero_([{0}.data])"]
    writes += ["torch.sin({0}.detach() * 2, out={0}.detach())", "{0}.contiguous()[0] = 1"]
    _insert(block, pick, name, pick([*writes, "with torch.no_grad(): {0}.mul_(2)"]).format(name))


def in_place(block, pick, values):
    methods = dict(zip("+-*/", ("add_", "sub_", "mul_", "div_"), strict=True))

    def spellings(text, _):
        left, operator, right = text.split()
        return [f"{left}.{methods[operator]}({right})"]

    _replace(block, pick, r"\bv\d+ [-+*/] [\w.]+$", spellings)


def second_reader(block, pick, values):
    name, extra = _value(block, pick, values), f"extra{len(block.lines)}"
    readers = [
        "{0}.sin()",
        "{0}.sum()",
        "{0}.detach() * 2",
        "{0} + {0}.flip(0)",
        "torch.ones_like({0})",
        "{0}.argmax()",
    ]
    readers += [
        "{0}.new_ones({0}.shape[0])",
        "F.silu({0} @ torch.ones(8, 8, dtype={0}.dtype))",
        "F.rms_norm({0}, (8,))",
    ]
    _insert(block, pick, name, f"{extra} = {pick(readers).format(name)}")
    block.results += pick([[extra], [extra], []])


def returned(block, pick, values):
    name = _value(block, pick, values)
    block.results.append(pick(["{0}", "{0}", "{0}.detach()", "{0}[1:]", "{0}.flatten()"]).format(name))


def _span(block, pick):
    start = pick(range(len(block.lines)))
    return slice(start, start + pick([1, 2, 4, 8, 16, 1000]))


def _indented(lines):
    return "".join(f"\n    {line}" for line in "\n".join(lines).splitlines())


def no_grad(block, pick, values):
    span = _span(block, pick)
    block.lines[span] = ["with torch.no_grad():" + _indented(block.lines[span])]


def checkpointed(block, pick, values):
    span, function = _span(block, pick), f"part{len(block.lines)}"
    later = "\n".join([*block.lines[span.stop :], *block.results])
    made = dict.fromkeys(re.findall(r"\b(\w+) = ", "\n".join(block.lines[span])))
    names = "".join(f"{name}, " for name in made if re.search(rf"\b{name}\b", later))
    body = _indented([*block.lines[span], f"return ({names})"])
    block.lines[span] = [f"def {function}():{body}\n({names}) = checkpoint({function}, use_reentrant=False)"]


def graph_break(block, pick, values):
    block.lines.insert(pick(range(len(block.lines))), "torch._dynamo.graph_break()")


CHANGES = {
    **{change.__name__: change for change in (axis, constant, operand, operation, operand_order, line_order, hook)},
    **{change.__name__: change for change in (write, in_place, second_reader, returned, no_grad, checkpointed)},
    "graph_break": graph_break,
    "cast": _passing_through("{0}.float().double()", "{0}.bfloat16().to({0}.dtype)", "{0}.to({0}.dtype, copy=True)"),
    "detach": _passing_through("{0}.detach()", "{0}.data", "{0} + ({0}.round() - {0}).detach()", "Reversed.apply({0})"),
    "copy": _passing_through("{0}.clone()", "{0}.contiguous()", "{0}[...]", "F.dropout({0}, 0.0)", "{0} * 1", "-{0}"),
    "layout": _passing_through(
        "{0}.mT.contiguous().mT",
        "{0}.transpose(0, 1).contiguous().transpose(0, 1)",
        "{0}[:1].expand_as({0})",
        "{0}[..., :1].expand_as({0})",
        "{0}.flatten().view({0}.shape)",
        "{0}.as_strided({0}.shape, {0}.stride())",
        "{0}.as_strided({0}.shape, {0}.stride(), 0)",
    ),
    "permutation": _passing_through(
        "{0}.mT",
        "{0}.transpose(0, 1)",
        "{0}.transpose(0, 1).reshape({0}.shape)",
        "{0}.flip(-1)",
        "{0}.roll(1, 0)",
        "{0}[:1]",
        "{0}[0]",
        "{0}[None]",
    ),
}
