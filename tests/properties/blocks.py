"""Writes the source of a small block from the supported spellings, with one operation on each line.

`pick` chooses one of a sequence. Most axes have size 8, so that a confusion of axes shows in no shape.
"""

import ast
from collections import Counter
from dataclasses import dataclass, field

MEAN_SQUARES = [
    "{0}.pow(2).mean(-1, keepdim=True)",
    "({0} * {0}).mean(dim=-1, keepdim=True)",
    "torch.sum({0}.square(), -1, True) / {1}",
    "torch.mean({0} ** 2, [-1]).unsqueeze(-1)",
]
SCALINGS = ["{0} * torch.rsqrt({1})", "{1} ** -0.5 * {0}", "{0} / {1}.sqrt()", "{0} * (1 / torch.sqrt({1}))"]
ACTIVATIONS = [
    "F.silu({0})",
    "{0} * torch.sigmoid({0} * 1.702)",
    "F.gelu({0})",
    "F.gelu({0}, approximate='tanh')",
    "{0} * 0.5 * (1.0 + torch.erf({0} / 1.4))",
    "F.relu({0}).square()",
    "0.5 * {0} * (1.0 + torch.tanh(0.8 * ({0} + 0.04 * torch.pow({0}, 3.0))))",
    "torch.where({0} > 0.1, {0}, {0}.exp() - 1)",
    "{0}.clamp(min=-0.5, max=0.7)",
    "F.softplus({0}, 2.0, 1.0)",
    "F.leaky_relu({0}, 0.2)",
    "F.elu({0}, 0.7)",
    "F.hardtanh({0}, -0.4, 0.9)",
    "torch.maximum({0}.sin(), {0}.cos())",
    "torch.log1p({0}.abs())",
    *(f"F.{name}({{0}})" for name in ("mish", "selu", "hardswish", "logsigmoid", "softsign", "tanhshrink", "relu6")),
]
MODULATIONS = ["{0} * (1 + {1})", "{0} + {1}", "{1} * {0}"]
FACTORS = [[], [], [("weight", 8)], [("weight", 8), ("table", "rows", 1, 1)], [("weight",)], [("weight", "rows", 1, 8)]]
SUMS = ["{0} + {1}", "{1} + {0}", "{0} - {1}", "{0} + {1} * {2}", "torch.add({0}, {1}, alpha=0.5)", "{1} / 4 + {0}"]
ROTATIONS = [  # each with the width of its tables
    (8, "{0} * {1} + torch.cat((-{0}[..., 4:], {0}[..., :4]), -1) * {2}"),
    (8, "{1} * {0} + {2} * torch.roll({0}, 4, -1)"),
    (8, "{0} * {1} + torch.stack((-{0}[..., 1::2], {0}[..., 0::2]), -1).flatten(-2) * {2}"),
    (4, "torch.cat(({0}[..., :4] * {1} - {0}[..., 4:] * {2}, {0}[..., 4:] * {1} + {0}[..., :4] * {2}), dim=-1)"),
    (4, "torch.cat(({0}[..., :4] * {1} + torch.cat((-{0}[..., 2:4], {0}[..., :2]), -1) * {2}, {0}[..., 4:]), -1)"),
    (4, "torch.view_as_real(torch.view_as_complex({0}.unflatten(-1, (4, 2))) * {1}).flatten(3)"),
]
FORMS = ["plain", "head norm", "wide norm", "turns", "packed", "gate"]
GATHERS = ["{0}[{1}]", "{0}.index_select(0, {1})", "torch.gather({0}, 0, {1}.reshape(-1, 1).expand(-1, 8))"]
UNSORTS = ["{0}[{1}.argsort()]", "torch.zeros_like({0}).index_copy_(0, {1}, {0})"]
LOSSES = [
    "F.cross_entropy({0}.flatten(0, 1), {1}.flatten(), ignore_index=3, reduction='{2}')",
    "F.cross_entropy({0}.transpose(1, 2), {1}, reduction='{2}', label_smoothing={3})",
    "F.cross_entropy({0}[:, :-1].reshape(-1, 8), {1}[:, 1:].reshape(-1), reduction='{2}')",
    "F.nll_loss(F.log_softmax({0}, -1).view(-1, 8), {1}.view(-1), ignore_index=0, reduction='{2}')",
    "{0}.log_softmax(dim=-1).gather(-1, {1}.unsqueeze(-1))",
    "torch.gather({0}, 2, {1}[..., None]).squeeze(-1) - torch.logsumexp({0}, -1)",
    "F.cross_entropy({0}.view(-1, 8), {1}.view(-1)) + {0}.logsumexp(-1).square().mean() * 0.1",
    "{0}.log_softmax(-1).gather(-1, {1}[..., None])[..., 0] - ({0}.softmax(-1) * {0}.log_softmax(-1)).sum(-1)",
]


@dataclass
class Block:
    inputs: dict = field(default_factory=dict)
    """By name: a number, or a role and a shape, in which "rows" and "length" stand for the batch's sizes."""
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)
    kinds: Counter = field(default_factory=Counter)
    """The sites that it has as it was written, attention aside."""
    spelled_out: int = 0

    def __str__(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "\n    ".join([f"def block({', '.join(self.inputs)}):", *"\n".join(body).splitlines()])


def write(pick):
    writer = _Writer(pick)
    h = writer.let(f"{writer.tensor('x', 'rows', 'length', 8)} * 1.5")
    stages = pick(["m", "h", "a", "m", "h", "mh", "mm", "mh", "am", "aa", "e", "e", "ae", "ee"])
    for stage in stages:
        h = {"m": writer.mlp, "a": writer.attention, "h": writer.head, "e": writer.experts}[stage](h)
    writer.block.results.append(h)
    return writer.block


class _Writer(ast.NodeTransformer):
    def __init__(self, pick):
        self.pick, self.block, self.rotation = pick, Block(), None

    def tensor(self, role, *shape):
        name = f"{role}{len(self.block.inputs)}"
        self.block.inputs[name] = (role, shape)
        return name

    def number(self, value):
        """A literal, or an argument, which is symbolic under ``dynamic=True``."""
        if self.pick([True, False]):
            return value
        name = f"number{len(self.block.inputs)}"
        self.block.inputs[name] = value
        return name

    def let(self, expression):
        return ast.unparse(self.visit(ast.parse(expression, mode="eval").body))

    def visit(self, node):
        text = ast.unparse(node)
        if text.startswith("*") or not any(isinstance(part, ast.Name) for part in ast.walk(node)):
            return node
        node = self.generic_visit(node)
        if not isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Compare):
            return node
        name = f"v{len(self.block.lines)}"
        self.block.lines.append(f"{name} = {ast.unparse(node)}")
        return ast.Name(name)

    def norm(self, x, kind, width=8):
        gain, bias, eps = self.tensor("weight", width), self.tensor("weight", width), self.number(0.01)
        if self.pick([True, False, False]):
            shift = f", {self.pick([None, bias])}" if kind == "layernorm" else ""
            return self.let(f"F.{kind[:-4]}_norm({x}, ({width},), {self.pick([gain, None])}{shift}, {eps})")
        centred = self.let(f"{x} - {x}.mean(-1, keepdim=True)") if kind == "layernorm" else x
        squares = MEAN_SQUARES + [f"{x}.var(-1, unbiased=False, keepdim=True)"] * (kind == "layernorm")
        variance = self.let(f"{self.pick(squares).format(centred, width)} + {eps}")
        unit = self.let(self.pick(SCALINGS).format(centred, variance))
        scaled = self.pick([f"{gain} * {unit}", f"{unit} * (1.0 + {gain})", unit])
        return self.let(self.pick([scaled, scaled, f"{scaled} + {bias}"]))

    def normed(self, x):
        kind = self.pick(["rmsnorm", "rmsnorm", "layernorm", None])
        self.block.kinds.update([kind] if kind else [])
        return self.norm(x, kind) if kind else x

    def linear(self, x, width=8, depth=8, adapter=False):
        form = self.pick(["linear", "transposed", "matmul", "addmm"])
        weight = self.tensor("weight", *((width, depth) if form in ("linear", "transposed") else (depth, width)))
        bias = self.tensor("weight", width) if form == "addmm" or self.pick([False, True]) else None
        added = f" + {bias}" if bias else ""
        spellings = {
            "linear": f"F.linear({x}, {weight}, {bias})",
            "transposed": f"{x} @ {weight}.t(){added}",
            "matmul": f"torch.matmul({x}, {weight}){added}",
            "addmm": f"torch.addmm({bias}, {x}.reshape(-1, {depth}), {weight}).view(*{x}.shape[:2], {width})",
        }
        y = self.let(spellings[form])
        if adapter:
            down, up = self.tensor("weight", 2, depth), self.tensor("weight", width, 2)
            kept, bias = self.pick([x, f"F.dropout({x}, 0.25)"]), self.pick([None, None, self.tensor("weight", width)])
            y = self.let(f"{y} + F.linear(F.linear({kept}, {down}), {up}, {bias}) * {self.number(0.5)}")
        return y

    def layers(self, h, count, width, head=False, alone=False):
        """Separate layers or the pieces of one, behind a norm. A head's adapter would leave that to Inductor."""
        form, adapted = self.pick(["separate", "separate", "chunk", "slices"]), self.pick([False, False, True])
        x = h if head and adapted else self.normed(h)
        for step in self.pick([[], [], [], MODULATIONS[:2], MODULATIONS[1:]]) if x != h and not head else ():
            x = self.let(step.format(x, self.tensor("weight", *self.pick([("rows", 1, 8), (1, 1, 8)]))))
        if x != h and not alone and self.pick([False, False, False, True]):  # The norm has another reader.
            self.block.results.append(self.let(self.pick([x, f"{x}.cumsum(-1)"])))
        if count == 1 or form == "separate":
            return [self.linear(x, width, adapter=adapted and self.pick([True, False])) for _ in range(count)]
        whole = self.linear(x, count * width, adapter=adapted)
        if form == "slices":
            return [self.let(f"{whole}[..., {i * width}:{(i + 1) * width}]") for i in range(count)]
        pieces = self.let(f"{whole}.chunk({count}, -1)")
        return [self.let(f"{pieces}[{i}]") for i in range(count)]

    def residual(self, h, x, depth=8):
        self.block.kinds["residual"] += 1
        y = self.linear(x, 8, depth, adapter=self.pick([False, False, False, True]))
        y = self.normed(y) if self.pick([False, False, True]) else y
        y = self.let(self.pick([y, y, f"F.dropout({y}, 0.25)"]))
        for vector in self.pick(FACTORS):
            y = self.let(f"{y} * {self.tensor(*vector)}")
        return self.let(self.pick(SUMS).format(h, y, self.number(0.3)))

    def mlp(self, h):
        gate, *up = self.layers(h, self.pick([2, 1]), 8)
        self.block.kinds["gated" if up else "activation"] += 1
        y = self.let(self.pick(ACTIVATIONS).format(gate))
        if up:
            y = self.let(self.pick(["{0} * {1}", "{1} * {0}", "{0} * ({1} + 1)"]).format(y, *up))
        return self.residual(h, y) if self.pick([True, True, False]) else self.let(f"{y}.flip(1)")

    def experts(self, h):
        x, count = self.let(f"{self.normed(h)}.view(-1, 8)"), self.pick([2, 1, 8])
        top = self.let(f"F.linear({x}, {self.tensor('weight', 8, 8)}).softmax(-1).topk({count}, -1)")
        weights, chosen = self.let(f"{top}[0]"), self.let(f"{top}[1].reshape(-1)")
        if self.pick([True, False]):
            sort = self.let(f"torch.sort({chosen})")
            expert, order = self.let(f"{sort}[0]"), self.let(f"{sort}[1]")
        else:
            order = self.let(f"torch.argsort({chosen}, stable=True)")
            expert = self.let(f"{chosen}[{order}]")
        ends = self.let(f"torch.histc({chosen}.float(), bins=8, min=0, max={self.pick([7, 8])}).cumsum(0).int()")
        token = self.let(self.pick([f"{order} // {count}", f"torch.div({order}, {count}, rounding_mode='floor')"]))
        rows = self.let(self.pick(GATHERS).format(x, token))

        def grouped(rows, width=8):
            stacks = [self.tensor("weight", 8, 8, width), f"{self.tensor('weight', 8, width, 8)}.transpose(1, 2)"]
            bias = self.pick(["", f" + {self.tensor('weight', 8, width)}[{expert}]"])
            return self.let(f"grouped_mm({rows}, {self.pick(stacks)}, {ends}){bias}")

        form = self.pick(["halves", "separate", "turns", "ungated"])
        if form in ("halves", "turns"):
            z = grouped(rows, 16)
            gate, *up = (self.let(f"{z}[:, {cut}]") for cut in ((":8", "8:") if form == "halves" else ("::2", "1::2")))
        else:
            gate, *up = (grouped(rows) for _ in range(1 + (form == "separate")))
        y = grouped(self.let(" * ".join([f"({self.pick(ACTIVATIONS).format(gate)})", *up])))
        weighted = f"{y} * {weights}.reshape(-1)[{order}].unsqueeze(-1)"
        sums = [
            f"({self.pick(UNSORTS).format(y, order)}.view(-1, {count}, 8) * {weights}[..., None]).sum(1)",
            f"({weighted})[{order}.argsort()].view(-1, {count}, 8).sum(-2)",
            f"torch.zeros_like({x}).index_add_(0, {token}, {weighted})",
        ]
        self.block.kinds.update(["experts", "residual"])
        y = self.let(f"{self.pick(sums)}.view({h}.shape)")
        return self.let(self.pick(SUMS).format(h, y, self.number(0.3)))

    def attention(self, h):
        if self.rotation is None:  # Layers share their tables.
            width, spelling = self.pick(ROTATIONS)
            shape = self.pick([("length", width), ("rows", 1, "length", width)])
            role = "complex" if "complex" in spelling else "table"
            self.rotation = spelling, [self.tensor(role, *shape) for _ in range(2)]
        spelling, tables = self.rotation
        count = self.pick([2, 8])
        form, kind = self.pick(FORMS), self.pick(["rmsnorm", "layernorm"])
        if form == "turns":
            turns = self.let(f"{self.layers(h, 1, count * 24)[0]}.unflatten(-1, ({count}, 24)).chunk(3, -1)")
            q, k, v = (self.let(f"{turns}[{i}]") for i in range(3))
        elif form == "packed":
            packed = self.let(f"{self.layers(h, 1, count * 24)[0]}.unflatten(-1, (3, {count}, 8))")
            packed = self.let(self.pick([f"{packed}.unbind(2)", f"{packed}.permute(2, 0, 1, 3, 4)"]))
            q, k, v = (self.let(f"{packed}[{i}]") for i in range(3))
        elif form == "gate":
            pairs = [self.let(f"{z}.unflatten(-1, ({count}, 16)).chunk(2, -1)") for z in self.layers(h, 2, count * 16)]
            q, k = (self.norm(self.let(f"{pair}[0]"), kind) for pair in pairs)
            v = self.let(f"{pairs[0]}[1].cumsum(-1) + {pairs[1]}[1].cumsum(-1)")
        else:
            q, k, v = self.layers(h, 3, count * 8)
            q, k = (self.norm(z, kind, count * 8) if form == "wide norm" else z for z in (q, k))
            q, k, v = (self.let(f"{z}.unflatten(-1, ({count}, 8))") for z in (q, k, v))
            q, k = (self.norm(z, kind) if form == "head norm" else z for z in (q, k))
        q, k, v = (self.let(f"{z}.transpose(1, 2)") for z in (q, k, v))
        q, k = (self.let(spelling.format(z, *tables)) for z in (q, k))
        self.block.kinds["rope"] += 1
        if self.pick([True, False]):
            mixed = self.spelled_out(q, k, v, count)
        else:
            repeat = self.pick(
                ["{0}.repeat_interleave(2, 1)", "{0}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)"]
            )
            k, v = (self.let(repeat.format(f"{z}[:, :{count // 2}]")) for z in (k, v))
            mask = self.pick([None, self.tensor("mask", "rows", 1, "length", "length")])
            mixed = self.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, scale=0.1)")
        return self.residual(h, self.let(f"{mixed}.transpose(1, 2).flatten(2)"), count * 8)

    def spelled_out(self, q, k, v, count):
        products = ["{0} @ {1}.transpose(2, 3) * {2}", "torch.einsum('bhqd,bhkd->bhqk', {0} * {2}, {1})"]
        scores = self.let(self.pick(products).format(q, k, self.number(0.1)))
        scores = self.let(self.pick(["{0}", "torch.tanh({0} / 0.5) * 0.5"]).format(scores))
        if self.pick([False, True]):
            scores = self.let(f"{scores} + {self.tensor('weight', count, 1, 'length')}")
        if hiding := self.pick([None, "{0}.masked_fill(~{1}, -1e35)", "{0} + torch.where({1}, 0.0, -1e35)"]):
            scores = self.let(hiding.format(scores, self.tensor("mask", "rows", 1, "length", "length")))
        if self.pick([False, True]):
            sinks = self.let(f"{self.tensor('weight', count, 1, 1)}.expand(*{scores}.shape[:3], 1)")
            weights = self.let(f"torch.cat([{scores}, {sinks}], -1).softmax(-1)[..., :-1]")
        else:
            weights = self.let(f"{scores}.softmax(-1)")
        self.block.spelled_out += 1
        return self.let(f"{weights} @ {v}")

    def head(self, h):
        """A temperature that is made behind the head puts the call there, too late for another reader of its norm."""
        temperature = self.tensor("weight", *self.pick([(), ("rows", 1, 1), ("rows", "length", 1)]))
        late = f" / {temperature}.exp()"
        divided = self.pick(["", "", " / 0.8", late, f" / {self.let(f'{temperature}.exp()')}"])
        (z,) = self.layers(h, 1, 8, head=True, alone=divided == late)
        logits = self.let(self.pick(["{0}", "{0} * {1}", "torch.tanh({0} / 2.0) * 2.0"]).format(z, self.number(0.7)))
        self.block.results += self.pick([[logits], []])
        scores = self.let(logits + divided)
        self.block.kinds["loss"] += 1
        options = self.tensor("labels", "rows", "length"), self.pick(["mean", "sum", "none"]), self.number(0.1)
        return self.let(self.pick(LOSSES).format(scores, *options))
