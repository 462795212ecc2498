"""The ways to run a workload. Each gets its own modules around the same parameters."""

import copy
import functools
import json
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import coda_inductor
from bench.workloads import Workload
from coda_inductor.attention.kernels import choice, flash4
from coda_inductor.findings import ATTENTION_KINDS, KINDS
from coda_inductor.lowering import choice as lowering
from coda_inductor.lowering import op
from coda_inductor.lowering.plan import FEW_ROWS
from coda_inductor.measure import Step
from coda_inductor.reparam.rewrite.trial import repays_a_search

# transformers builds no mask for an attention that has no mask function, and then passes is_causal and enable_gqa.
_UNMASKED = "sdpa_without_mask"
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Contender:
    backend: str | None = None
    unmasked: bool = False
    """The dense mask and the repeat of K and V are removed by hand."""
    liger: bool = False
    kernels: str = "auto"
    disabled: tuple[str, ...] = ()
    spelled: bool = False
    """The model spells its attention out, whatever the workload says."""
    flash: bool = True
    """FlashAttention-4 is used if it is installed."""
    cudnn: bool = True
    """Whether attention may use cuDNN, whose plans PyTorch mixes up where gradients differ in their strides."""
    cute: bool = True
    """Without CuTe and its timings, Hopper is treated as any other card."""
    padding: str = "exact"
    logits: str = "stored"
    precision: str = "model"
    torchao: str | None = None
    """The recipe by which torchao converts the layers to FP8."""
    layerwise: bool = False
    """Through `coda_inductor.compile`."""
    mode: str | None = None

    @property
    def in_fp8(self) -> bool:
        return self.precision == "fp8" or self.torchao is not None

    def unsuited(self, workload: Workload, device: torch.device) -> str | None:
        if self.unmasked and not workload.is_causal:
            return "this batch needs its mask"
        if self.padding == "skip" and (workload.batch not in ("padded", "chat") or not workload.training):
            return "this batch has no padding to skip"
        if (self.liger or self.torchao or self.kernels != "auto") and device.type != "cuda":
            return "needs a GPU"
        return None

    def prepare(self, workload: Workload, model: Any, inputs: dict[str, Any], dump: Path | None) -> Step:
        model = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
        base = model.get_base_model() if workload.lora else model
        if workload.checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        if self.unmasked:
            AttentionInterface.register(_UNMASKED, sdpa_attention_forward)
            base.set_attn_implementation(_UNMASKED)
            assert base.config._attn_implementation == _UNMASKED
        if self.spelled:
            base.set_attn_implementation("eager")
        if self.torchao:
            with_torchao(base, self.torchao)
        patches = _apply_liger(base) if self.liger else nullcontext if self.flash else _without_flash
        patches = patches if self.cute else functools.partial(mock.patch.object, lowering, "_cute_works", lambda: False)
        own: dict[str, Any] = {"kernels": self.kernels, "disable": self.disabled, "dump": dump}
        own |= {"padding": self.padding, "logits": self.logits, "precision": self.precision}
        if self.layerwise:
            model = coda_inductor.compile(model, **own)
        elif self.backend:
            options = {f"coda.{name}": value for name, value in own.items() if self.backend == "coda"}
            options |= torch._inductor.list_mode_options(self.mode or "default")
            model = torch.compile(model, backend=self.backend, dynamic=False, options=options or None)

        def step() -> torch.Tensor:
            with patches(), nullcontext() if self.cudnn else sdpa_kernel(_WITHOUT_CUDNN):
                return workload.step(model, inputs)

        return step

    def audit(self, workload: Workload, device: torch.device, dump: Path, ran: Counter[str]) -> tuple[str, list[str]]:
        """What the dump says was fused, and every way in which that, or the families that `ran`, is not as expected."""
        graphs = json.loads((dump / "report.json").read_text())["graphs"]
        fused = Counter(site["kind"] for graph in graphs for site in graph["fused"])
        declined = Counter((site["kind"], site["code"]) for graph in graphs for site in graph["declined"])
        providers = sorted({site["provider"] for graph in graphs for site in graph["fused"] if "provider" in site})
        kernels = {site["kernel"] for graph in graphs for site in graph["fused"]} - {"torch"}
        problems = [f"{kind} is disabled but fused" for kind in self.disabled if fused[kind]]
        spelled = self.spelled or workload.attention == "eager"
        small = not repays_a_search(workload.rows, workload.length, workload.config().hidden_size)
        excused = {*self.disabled, *["rows"] * (small and declined["rows", "rows-few"] > 0)}
        for kind, count in workload.sites(spelled, self.layerwise).items():
            if not {kind, "mask" * (kind == "attention")} & excused and fused[kind] < count:
                problems.append(f"{fused[kind]} {kind} fused, not {count}")
        problems += [f"declined [{code}]" for kind, code in declined if kind == "rows" and kind not in excused]
        in_fp8 = sum(site.get("precision") == "fp8" for graph in graphs for site in graph["fused"])
        problems += ["no site is in FP8"] * (self.precision == "fp8" and not in_fp8)
        problems += [f"{name} failed" for name in choice.broken]
        hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
        cute = hopper and self.cute and self.kernels != "triton" and workload.rows * workload.length > FEW_ROWS
        family = "reference" if device.type != "cuda" else "cute" if cute else "triton"
        if kernels - {family, "auto"} - ({"triton"} if family == "cute" else set()):
            problems.append(f"the report names {sorted(kernels)}, not {family}")
        if kernels and family != "reference" and (not ran[family] or (family == "triton" and ran["cute"])):
            problems.append(f"the launches were {dict(ran)}, not on {family}")
        parts = (
            ", ".join(f"{count} {kind}" for kind, count in fused.items()) or "nothing",
            f"kernels: {', '.join(sorted(kernels))}" if kernels else "",
            f"{in_fp8} in FP8" if in_fp8 else "",
            f"attention: {', '.join(providers)}" if providers else "",
            "launches: " + ", ".join(f"{count} {name}" for name, count in ran.items()) if ran else "",
            *(f"declined {count} {kind} [{code}]" for (kind, code), count in declined.items()),
        )
        return f"{len(graphs)} graph(s) fused " + "; ".join(filter(None, parts)), problems


def launches() -> Counter[str]:
    """How many kernels of each family this process has launched."""
    return sum((Counter({kernel.plan.family: kernel.launches}) for kernel in op.kernels.values()), Counter())


def with_torchao(model: torch.nn.Module, recipe: str, *, emulate: bool = False) -> None:
    """Converts every linear layer but the head, which coda leaves alone too."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: "lm_head" not in name)


def _without_flash() -> AbstractContextManager[Any]:
    return mock.patch.object(flash4, "runs_on", lambda device: False)


def _apply_liger(model: Any) -> Callable[[], AbstractContextManager[Any]]:
    """Patch this instance. Liger also rebinds globals of the model's module: those hold only in the given context."""
    import liger_kernel.transformers as liger

    namespace = vars(sys.modules[type(model).__module__])
    before = dict(namespace)
    try:
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
        rebound = {name: value for name, value in namespace.items() if value is not before.get(name)}
    finally:
        namespace.update(before)
    return lambda: mock.patch.multiple(sys.modules[type(model).__module__], **rebound)


CONTENDERS = {
    "eager": Contender(),
    "eager-no-cudnn": Contender(cudnn=False),
    "inductor": Contender("inductor"),
    "tuned": Contender("inductor", unmasked=True),
    "tuned-graphs": Contender("inductor", unmasked=True, mode="reduce-overhead"),
    "tuned-autotune": Contender("inductor", unmasked=True, mode="max-autotune"),
    "liger": Contender(liger=True),
    "torchao-rowwise": Contender("inductor", unmasked=True, torchao="rowwise"),
    "torchao-tensorwise": Contender("inductor", unmasked=True, torchao="tensorwise"),
    "coda": Contender("coda"),
    "coda-fp8": Contender("coda", precision="fp8"),
    "coda-graphs": Contender("coda", mode="reduce-overhead"),
    "coda-autotune": Contender("coda", mode="max-autotune"),
    "coda-tuned": Contender("coda", unmasked=True),
    "coda-mask-only": Contender("coda", disabled=tuple(kind for kind in KINDS if kind not in ATTENTION_KINDS)),
    "coda-no-mask": Contender("coda", disabled=("mask",)),
    "coda-spelled": Contender("coda", spelled=True),
    "coda-no-flash": Contender("coda", flash=False),
    "coda-triton-no-flash": Contender("coda", kernels="triton", flash=False),
    "coda-no-rows": Contender("coda", disabled=("rows",)),
    "coda-no-experts": Contender("coda", disabled=("experts",)),
    "coda-skip": Contender("coda", padding="skip"),
    "coda-lazy": Contender("coda", logits="lazy"),
    "coda-skip-lazy": Contender("coda", padding="skip", logits="lazy"),
    "coda-layers": Contender("coda", layerwise=True),
    "coda-cute": Contender("coda", kernels="cute"),
    "coda-untimed": Contender("coda", cute=False),
    "coda-triton": Contender("coda", kernels="triton"),
}
