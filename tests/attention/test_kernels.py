"""The choice of a kernel, where one is missing or broken, and what FlexAttention is told of a mask."""

import logging

import pytest
import torch
from mask_cases import MASKS, Rewriter, attention, operands, routed, with_gradients
from spelled_cases import SPELLINGS, differentiated
from support import sweep
from torch.testing import assert_close

from coda_inductor.attention.form import Form
from coda_inductor.attention.kernels import choice, cpu, dense, flash4, flex
from coda_inductor.attention.kernels.problem import Problem
from coda_inductor.attention.structure import spans

CPU = torch.device("cpu")


@pytest.fixture
def broken(monkeypatch):
    """FlashAttention-4 seems to be the best kernel here."""
    monkeypatch.setattr(choice, "broken", set())
    monkeypatch.setattr(choice, "_STRUCTURED", (flash4.KERNEL, cpu.KERNEL))
    monkeypatch.setattr(flash4, "gains", lambda sizes, form: True)
    monkeypatch.setattr(flash4, "interface", lambda: __import__("flash_attn_that_is_half_installed"))
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.device(device))


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_a_kernel_that_fails_is_given_up_with_one_warning(broken, caplog):
    mask, qkv = MASKS["right-padded-heavily"][0](12), operands(12)
    for _ in range(2):
        assert_close(with_gradients(routed, qkv, mask), with_gradients(attention, qkv, mask))
    (said,) = warnings_in(caplog)
    assert "flash-attn-4" in said and "flash_attn_that_is_half_installed" in said


def test_the_report_names_no_kernel_that_cannot_be_imported(broken, caplog):
    sizes = flash4.Sizes(CPU, (4, 32, 4096, 64), (4, 8, 4096, 64), 2**25, True)
    assert [choice.foreseen(sizes, Form(1.0), biased=False) for _ in range(2)] == [None, None]
    assert len(warnings_in(caplog)) == 1


@pytest.mark.parametrize(
    ("batch", "length", "scores", "against_cudnn", "form", "gains"),
    [
        (4, 4096, 2048, True, Form(1.0, trains=True), True),
        (1, 512, 256, True, Form(1.0, trains=True), False),
        (1, 512, 256, True, Form(1.0, cap=50.0), True),
        (4, 4096, 2048, True, Form(1.0, dropout=0.1, trains=True), False),
        (4, 4096, 256, False, Form(1.0, trains=True), True),
        (64, 4096, 32, False, Form(1.0, trains=True), False),
    ],
)
def test_flash4_takes_only_what_it_is_faster_at(monkeypatch, batch, length, scores, against_cudnn, form, gains):
    monkeypatch.setattr(flash4, "runs_on", lambda device: True)
    sizes = flash4.Sizes(CPU, (batch, 32, length, 64), (batch, 8, length, 64), batch * length * scores, against_cudnn)
    assert flash4.gains(sizes, form) == gains


@pytest.mark.parametrize(
    ("length", "against_cudnn", "gains"), [(4096, True, False), (4096, False, True), (4160, True, True)]
)
def test_flash4_takes_the_widest_heads_only_where_cudnn_does_not(monkeypatch, length, against_cudnn, gains):
    monkeypatch.setattr(flash4, "runs_on", lambda device: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    sizes = flash4.Sizes(CPU, (4, 8, length, 256), (4, 4, length, 256), 2 * length**2, against_cudnn)
    assert flash4.gains(sizes, Form(1.0, trains=True)) == gains


@pytest.mark.parametrize("kind", ["causal", "window-right-padded", "bidirectional-packed", "holes-and-keyless-queries"])
def test_flex_attention_skips_only_hidden_blocks(kind):
    n = 600
    mask, bits = MASKS[kind][0](n)[:, 0], None
    if "holes" in kind:
        dense.pack(mask, bits := torch.empty(3 * n * dense.row_bytes(n), dtype=torch.uint8))
    blocks = flex.block_mask(spans(mask)[:2], None if bits is None else bits.view(3, n, -1), n, n)
    mask = torch.nn.functional.pad(mask, (0, 40, 0, 40))
    places = torch.meshgrid(*map(torch.arange, mask.shape), indexing="ij")
    assert torch.equal(blocks.mask_mod(places[0], 0, *places[1:]), mask)
    tiles = mask.unflatten(2, (5, 128)).unflatten(1, (5, 128))
    assert torch.equal(blocks.to_dense()[:, 0].bool(), tiles.any(4).any(2))
    assert torch.equal(blocks.full_kv_num_blocks[:, 0], tiles.all(4).all(2).sum(2).int() * (bits is None))
    assert torch.equal(blocks.q_num_blocks + blocks.full_q_num_blocks, tiles.any(4).any(2).sum(1).int()[:, None])
    assert blocks.kv_indices.stride() == blocks.q_indices.stride() == (25, 25, 5, 1)


@pytest.mark.parametrize(("queries", "keys", "padded"), [(1, 130, (128, 256)), (200, 128, (256, 128))])
def test_flex_attention_gets_whole_blocks(queries, keys, padded, monkeypatch):
    """It is told to check no bounds. A bias is not copied along the axes that it is expanded to."""
    seen = []

    def kernel(q, k, v, mask, biases, *_):
        mask.mask_mod(1, 0, padded[0] - 1, padded[1] - 1)
        seen.extend([(q.shape[1], k.shape[1]), mask.seq_lengths, v.shape[1], *(bias.shape for bias in biases)])
        return q, q.new_zeros(4, 2, q.shape[1])

    monkeypatch.setattr(flex, "_compiled", lambda: kernel)
    q, k = torch.randn(2, queries, 4, 16), torch.randn(2, keys, 4, 16)
    bits = torch.zeros(1, queries, dense.row_bytes(keys), dtype=torch.uint8)
    biases = [torch.randn(1, 4, 1, keys).expand(2, 4, queries, keys), torch.randn(1, 1, queries, keys)]
    mask = dense.band(queries, keys, False, 0, CPU)._replace(bits=bits, biases=biases)
    out, lse = flex.KERNEL.forward(Problem(q, k, k, Form(1.0), torch.zeros(2), 0, dense=mask))
    assert seen == [padded, padded, padded[1], (4, padded[1]), padded if queries > 1 else padded[1:]]
    assert torch.equal(out, q) and lse.shape == (4, 2, queries)


@pytest.mark.parametrize("name", sweep(["capped", "alibi"], quick=["capped"]))
def test_flex_attention_compiles_inside_our_op(name, monkeypatch):
    """The CPU has no kernel for its backward, so it is traced as on a GPU, and then run op by op."""
    compiled = torch.compile(flex.attend, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    monkeypatch.setattr(choice, "_STRUCTURED", ())
    monkeypatch.setattr(choice, "_SHORT", (flex.KERNEL._replace(takes=lambda _: True, optional=False),))
    fused = torch.compile(SPELLINGS[name], backend=Rewriter("aot_eager"), fullgraph=True)
    choice.ran.clear()
    for kind, n in (("causal", 150), ("holes", 140)):
        tensors, mask = operands(n, size=16, dtype=torch.float32), MASKS[kind][0](n)
        expected = differentiated(SPELLINGS[name], tensors, mask=mask)
        assert_close(differentiated(fused, tensors, mask=mask), expected, rtol=1e-4, atol=1e-4)
    assert choice.ran == {"flex-attention": 4}


@pytest.mark.parametrize("keys", [13, 16])
def test_a_bias_whose_heads_come_last_in_memory_gets_aligned_rows(keys):
    bias = torch.randn(keys, keys, 4).permute(2, 0, 1)[None]
    mask = dense.band(keys, keys, False, 0, CPU)._replace(biases=[bias]).additive(torch.empty(1, keys))
    assert (mask.stride(3), mask.stride(2) % 8) == (1, 0)
    assert torch.equal(mask, bias)
