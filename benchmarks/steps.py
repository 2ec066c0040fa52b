"""A forward and backward pass on a subclassed batch, with each cure."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torchvision import models

from benchmarks.timing import CONTROL, Setup, compare
from tensorcast import Transfer, TypedTensor, cast_forward, to_plain


class Bare(torch.Tensor):
    pass


class Image(TypedTensor):
    pass


def without_fastai(run: Callable[[], Any]) -> Callable[[], Any]:
    """Importing fastai replaces `Tensor.as_subclass`, which would slow every other subclass."""
    return patch.object(torch.Tensor, "as_subclass", torch._C.TensorBase.as_subclass)(run)


def step(model: torch.nn.Module, x: torch.Tensor, autocast: torch.dtype | None = None) -> None:
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        loss = model(x).float().square().mean()
    loss.backward()
    model.zero_grad()


def contenders_for(model: torch.nn.Module, x: torch.Tensor, **options: Any) -> dict[str, Any]:
    run, bare = partial(step, model, **options), x.as_subclass(Bare)
    return {
        "plain": partial(run, x),
        CONTROL: partial(run, x),
        "bare subclass": without_fastai(lambda: run(bare)),
        "TypedTensor": partial(run, Image(x)),
        "to_plain": lambda: run(to_plain(bare)),
    }


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    from fastai.torch_core import TensorImage

    transfer = Transfer(setup.device)
    builders = {"ResNet-18": models.resnet18, "MobileNetV3-small": models.mobilenet_v3_small}
    for name, build in builders.items():
        model = build().to(memory_format=torch.channels_last)
        x = torch.rand(8, 3, *setup.pick((64, 64), (32, 32))).to(memory_format=torch.channels_last)
        contenders, batch = contenders_for(model, x), {"image": TensorImage(x)}
        del contenders["to_plain"]
        contenders["fastai"] = partial(step, model, batch["image"])
        contenders["Transfer"] = lambda m=model, b=batch: step(m, transfer(b)["image"])
        times = setup.in_turns(contenders, 61)
        yield compare(f"{name}, through Transfer", times, "Transfer", "plain", 1.02)
        for subject in ("TypedTensor", "bare subclass", "fastai"):
            yield compare(f"{name}, {subject}", times, subject, "plain")
    yield from on_meta_tensors(setup)


def on_meta_tensors(setup: Setup) -> Iterator[dict[str, Any]]:
    """MONAI's own networks, on a batch as MONAI's loader collates it."""
    from monai.data import MetaTensor, list_data_collate
    from monai.networks.nets import DenseNet121, UNet

    cases = {
        "3-D UNet": (UNet(3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2), (32, 32, 32)),
        "DenseNet-121": (DenseNet121(2, 1, 2), (64, 64)),
    }
    for name, (model, shape) in cases.items():
        x = list_data_collate([MetaTensor(torch.rand(1, *shape)) for _ in range(setup.pick(4, 2))])
        twin, cast = copy.deepcopy(model), copy.deepcopy(model)
        cast_forward(cast)
        contenders = {
            "plain": partial(step, model, to_plain(x)),
            CONTROL: partial(step, copy.deepcopy(model), to_plain(x)),
            "MetaTensor": without_fastai(lambda m=twin, x=x: step(m, x)),
            "cast_forward": partial(step, cast, x),
        }
        times = setup.in_turns(contenders, 41)
        yield compare(f"{name}, through cast_forward", times, "cast_forward", "plain", 1.02)
        yield compare(f"{name}, MetaTensor", times, "MetaTensor", "plain")


def run_on_accelerator(setup: Setup) -> Iterator[dict[str, Any]]:
    """The set-up of PyTorch issue 79321: ResNet-50, 224 px, batch 64, mixed precision."""
    for layout in (torch.contiguous_format, torch.channels_last):
        model = models.resnet50().to(setup.device, memory_format=layout)
        x = torch.rand(setup.pick((64, 3, 224, 224), (2, 3, 32, 32)), device=setup.device)
        autocast = torch.bfloat16 if setup.device.type == "cpu" else torch.float16
        contenders = contenders_for(model, x.to(memory_format=layout), autocast=autocast)
        times = setup.in_turns(contenders, 15, 5)
        case = f"ResNet-50, {str(layout).removeprefix('torch.')}"
        yield compare(f"{case}, to_plain", times, "to_plain", "plain", 1.02)
        for subject in ("TypedTensor", "bare subclass"):
            yield compare(f"{case}, {subject}", times, subject, "plain")
