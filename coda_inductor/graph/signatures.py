"""The operations that the patterns know: their names as methods, functions and operators, and their parameters."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from coda_inductor.epilogue.program import UNARY
from coda_inductor.torch_private import is_grouped_product

_REQUIRED = object()


def takes(*required: str, **defaults: Any) -> dict[str, Any]:
    return dict.fromkeys(required, _REQUIRED) | defaults


_UNARY = (
    *UNARY,
    *("square", "reciprocal", "logsigmoid", "softsign", "tanhshrink", "detach", "view_as_real", "view_as_complex"),
)
_ACTIVATIONS = ("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid")
_BINARY = ("mul", "maximum", "minimum", "lt", "le", "gt", "ge", "matmul")
_LEGACY_LOSS = {"weight": None, "size_average": None, "ignore_index": -100, "reduce": None, "reduction": "mean"}
SIGNATURES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_UNARY, takes("input")),
    **dict.fromkeys(_ACTIVATIONS, takes("input", inplace=False)),
    **dict.fromkeys(_BINARY, takes("input", "other")),
    **dict.fromkeys(("add", "sub"), takes("input", "other", alpha=1)),
    "div": takes("input", "other", rounding_mode=None),
    "pow": takes("input", "exponent"),
    "where": takes("condition", "input", "other"),
    "clamp": takes("input", min=None, max=None),
    "clamp_min": takes("input", "min"),
    "clamp_max": takes("input", "max"),
    "gelu": takes("input", approximate="none"),
    "elu": takes("input", alpha=1.0, inplace=False),
    "leaky_relu": takes("input", negative_slope=0.01, inplace=False),
    "hardtanh": takes("input", min_val=-1.0, max_val=1.0, inplace=False),
    "softplus": takes("input", beta=1.0, threshold=20.0),
    "dropout": takes("input", p=0.5, training=True, inplace=False),
    "linear": takes("input", "weight", bias=None),
    "addmm": takes("input", "mat1", "mat2", beta=1, alpha=1),
    "mean": takes("input", dim=None, keepdim=False, dtype=None),
    "sum": takes("input", dim=None, keepdim=False, dtype=None),
    "var": takes("input", dim=None, unbiased=True, keepdim=False, correction=None),
    "rms_norm": takes("input", "normalized_shape", weight=None, eps=None),
    "layer_norm": takes("input", "normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True),
    "cat": takes("tensors", dim=0),
    "stack": takes("tensors", dim=0),
    "repeat_interleave": takes("input", "repeats", dim=None),
    "flip": takes("input", "dims"),
    "roll": takes("input", "shifts", dims=None),
    "transpose": takes("input", "dim0", "dim1"),
    "narrow": takes("input", "dim", "start", "length"),
    "split": takes("input", "sizes", dim=0),
    "chunk": takes("input", "sizes", dim=0),
    "tensor_split": takes("input", "sizes", dim=0),
    "unbind": takes("input", dim=0),
    "gather": takes("input", "dim", "index"),
    "logsumexp": takes("input", "dim", keepdim=False),
    "log_softmax": takes("input", dim=None, _stacklevel=3, dtype=None),
    "softmax": takes("input", dim=None, _stacklevel=3, dtype=None),
    "masked_fill": takes("input", "mask", "value"),
    "bmm": takes("input", "mat2"),
    "grouped_mm": takes("input", "mat2", offs=None, bias=None, out_dtype=None),
    "baddbmm": takes("input", "batch1", "batch2", beta=1, alpha=1),
    "nll_loss": takes("input", "target", **_LEGACY_LOSS),
    "cross_entropy": takes("input", "target", **_LEGACY_LOSS, label_smoothing=0.0),
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "train": "training"} | dict.fromkeys(
    ("split_size", "split_size_or_sections", "split_sizes", "chunks", "sections", "indices"), "sizes"
)
SYNONYMS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"},
    **{"negative": "neg", "absolute": "abs", "clip": "clamp", "expit": "sigmoid", "mm": "matmul"},
    **{"concat": "cat", "concatenate": "cat", "swapaxes": "transpose", "swapdims": "transpose"},
    **{"split_with_sizes": "split", "numpy_T": "T"},
}
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
EXPANSIONS = ("expand", "expand_as")
_COPIES = ("contiguous", "clone", *EXPANSIONS)
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
METADATA = ("size", "dim", "numel", "shape", "ndim", "dtype", "device", "sym_size", "sym_numel")
TRANSPOSES = ("t", "T", "mT")
KNOWN = (*SIGNATURES, *SYNONYMS, *_RESHAPES, *_COPIES, *CASTS, *METADATA, *TRANSPOSES, "permute", "getitem")
KNOWN += ("einsum",)


def _functions() -> dict[Any, str]:
    names = {}
    for name in (*KNOWN, *(f"{name}_" for name in KNOWN)):
        for namespace in (torch, F, torch.special, torch.Tensor, operator):
            function = getattr(namespace, name, None)
            # A method spelled as a function would hide that `Tensor.where` takes its arguments in another order.
            if callable(function) and function is not torch.Tensor.where:
                names[function] = name
    for name in ("add", "sub", "mul", "truediv", "pow"):
        names[getattr(operator, f"i{name}")] = f"{name}_"
    aten = torch.ops.aten
    return names | {aten.numpy_T: "T", aten.mT: "mT", aten.sym_size: "size", aten.sym_size.int: "size"}


_FUNCTIONS = _functions()


def name_of(node: Node) -> str:
    """The name that `node` calls, which may be a synonym or end in an underscore. Empty for an unknown function."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    if is_grouped_product(node.target):
        return "grouped_mm"
    return str(node.args[1]) if node.target is getattr else _FUNCTIONS.get(node.target, "")


def bind(node: Node, name: str, signature: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Every parameter's value, or None if the arguments do not fit the signature or an axis is not a constant."""
    signature, given = signature or SIGNATURES[name], list(node.args)
    if name == "where" and node.op == "call_method":
        signature = takes("input", "condition", "other")
    keywords = {_KEYWORDS.get(keyword, keyword): value for keyword, value in node.kwargs.items()}
    if len(given) > len(signature) or not keywords.keys() <= signature.keys():
        return None
    args = signature | dict(zip(signature, given, strict=False)) | keywords
    axes = [args[parameter] for parameter in ("dim", "dim0", "dim1") if parameter in args]
    if any(value is _REQUIRED for value in args.values()) or any(isinstance(axis, Node) for axis in axes):
        return None
    return args
