"""Ops as extensions define them: they write in place, and no name or version counter tells."""

import torch

_library = torch.library.Library("coda_tests", "FRAGMENT")
_library.define("lower(Tensor(a!) x) -> ()")
_library.impl("lower", lambda x: (x.data.tril_(), None)[1], "CPU")
torch.library.register_fake("coda_tests::lower", lambda x: None, lib=_library)
_library.define("fill_second(Tensor x, *, Tensor(a!)[] into) -> ()")
_library.impl("fill_second", lambda x, into: (into[1].data.fill_(x.flatten()[0].item()), None)[1], "CPU")
torch.library.register_fake("coda_tests::fill_second", lambda x, into: None, lib=_library)
ops = torch.ops.coda_tests


@torch.compiler.allow_in_graph
def quietly_lower(x):
    ops.lower(x.detach())
    return x.sum().detach()


WRITES = {
    "overload": lambda x: ops.lower.default(x.detach()),
    "packet": lambda x: ops.lower(x.detach()),
    "keyword list": lambda x: ops.fill_second(x.detach().flip(-1), into=[x.detach().clone(), x.detach()]),
    "function in the graph": quietly_lower,
    "aten packet": lambda x: torch.ops.aten.tril_(x.data),
    "foreach": lambda x: torch._foreach_zero_([x.data]),
}
