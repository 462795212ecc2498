"""What the sweep of model types trains: for each task, its models and a batch that one of them takes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from transformers.models.auto import modeling_auto

from bench import tiny_libraries
from bench.tiny_models import tiny_batch, tiny_model

Batch = dict[str, Any]

_IGNORED = -100
_IMAGE_TOKEN = 2
"""Below the tokens of `tiny_batch`."""


class Task(NamedTuple):
    title: str
    families: Collection[str]
    model: Callable[..., torch.nn.Module]
    """Of a family, with overrides of its configuration."""
    batch: Callable[[Any], Batch]


def _padded(_: Any) -> Batch:
    ids = tiny_batch()["input_ids"]
    real = torch.arange(ids.shape[1]) < torch.tensor([[ids.shape[1]], [11]])
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, _IGNORED)}


def _masked(model: Any) -> Batch:
    batch = _padded(model)
    batch["labels"][:, ::2] = _IGNORED
    return batch


def _translation(model: Any) -> Batch:
    batch = _padded(model)
    targets = batch["input_ids"].flip(0)[:, :12].contiguous()
    return batch | {"decoder_input_ids": targets.roll(1, 1), "labels": targets, "use_cache": False}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def _pixels(config: Any) -> torch.Tensor:
    size = getattr(getattr(config, "vision_config", config), "image_size", None) or 64
    return _random(2, 3, *((size, size) if isinstance(size, int) else size))


def _classification(model: Any) -> Batch:
    return {"pixel_values": _pixels(model.config), "labels": torch.tensor([0, 1])}


def _images(model: Any) -> Iterator[Batch]:
    """Two images, in each of the forms that processors give them."""
    accepted, pixels = inspect.signature(model.forward).parameters, _pixels(model.config)
    if "image_grid_thw" in accepted:
        vision, grid = model.config.vision_config, torch.tensor([[1, 4, 4]] * 2)
        patch = (3, getattr(vision, "temporal_patch_size", 1), vision.patch_size, vision.patch_size)
        yield {"pixel_values": _random(32, *patch).flatten(1), "image_grid_thw": grid}
        yield {"pixel_values": _random(32, *patch).squeeze(2), "image_grid_thw": grid}
    if "image_sizes" in accepted:
        yield {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]] * 2)}
    yield {"pixel_values": pixels}
    yield {"pixel_values": pixels[:, None]}


def _with_placeholders(model: Any, images: Batch) -> Batch:
    """Each sequence starts with one token for each row that the tower makes of its image."""
    batch = tiny_batch() | images
    if not hasattr(model.config, "image_token_id"):
        return batch
    rows = model.base_model.get_image_features(**images).pooler_output
    count = sum(x.numel() for x in rows) // (2 * model.get_input_embeddings().embedding_dim)
    ids = torch.cat([torch.full((2, count), _IMAGE_TOKEN), batch["input_ids"]], 1)
    is_image, accepted = ids == _IMAGE_TOKEN, inspect.signature(model.forward).parameters
    types = {name: is_image.long() for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
    return batch | types | {"input_ids": ids, "labels": ids.masked_fill(is_image, _IGNORED)}


def _captions(model: Any) -> Batch:
    for images in _images(model):
        with contextlib.suppress(Exception), torch.no_grad():  # A model refuses the other forms in any way.
            model(**(batch := _with_placeholders(model, images)))
            return batch
    raise ValueError("it takes its images in no common form")


def _vision_language(family: str, **overrides: Any) -> torch.nn.Module:
    model: Any = tiny_model(family, "ImageTextToText", **overrides)
    for holder in (model.config, *model.modules()):
        if hasattr(holder, "image_token_id"):
            holder.image_token_id = _IMAGE_TOKEN
    return model


def _with_head(head: str) -> Callable[..., torch.nn.Module]:
    return functools.partial(tiny_model, head=head)


CAUSAL = "causal"
TASKS = {
    CAUSAL: Task(
        "Causal language models", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, tiny_model, lambda _: tiny_batch()
    ),
    "masked": Task(
        "Masked language models", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, _with_head("MaskedLM"), _masked
    ),
    "seq2seq": Task(
        "Encoder-decoders",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        _with_head("Seq2SeqLM"),
        _translation,
    ),
    "image": Task(
        "Image classifiers",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        _with_head("ImageClassification"),
        _classification,
    ),
    "vision-language": Task(
        "Vision-language models", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, _vision_language, _captions
    ),
    "timm": Task("A sample of timm", tiny_libraries.TIMM, tiny_libraries.timm_model, tiny_libraries.timm_batch),
    "diffusers": Task(
        "A sample of diffusers",
        tiny_libraries.DIFFUSERS,
        tiny_libraries.diffusers_model,
        tiny_libraries.diffusers_batch,
    ),
}
