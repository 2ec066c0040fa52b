"""A batch of TypedTensors has each sample's metadata, or none, and never another sample's."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

import tensorcast as tc


class Scan(tc.TypedTensor):
    pass


def scans(count=4, shape=(4, 4), start=0):
    "Every element of a sample is its number."
    numbers = range(start, start + count)
    return [Scan(torch.full(shape, float(n)), number=n, unit="mm") for n in numbers]


def check(batch, numbers):
    assert (type(batch), batch.unit, batch.number) == (Scan, "mm", tuple(numbers))
    assert [row.number for row in batch] == [row.flatten()[0].item() for row in batch]


@pytest.mark.parametrize("collate", [None, tc.collate, tc.PooledCollate()])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_keeps_each_samples_value(collate, workers):
    loader = DataLoader(scans(7), 4, num_workers=workers, collate_fn=collate)
    for each in (loader, tc.speed_up(loader), tc.DeviceLoader(loader, tc.Transfer(plain=False))):
        first, last = each
        check(first, range(4))
        check(last, range(4, 7))


FOLLOWED = {
    "x[1:3]": [1, 2],
    "x[::2, 1]": [0, 2],
    "x[[3, 0, 3]]": [3, 0, 3],
    "x[np.array([-1, 1])]": [3, 1],
    "x[torch.tensor([True, False, False, True])]": [0, 3],
    "x[x.sum((1, 2)) > 20]": [2, 3],
    "x[..., 0]": [0, 1, 2, 3],
    "x[..., 1:3, :, :]": [1, 2],
    "x[:, [0, 1]]": [0, 1, 2, 3],
    "x[:, None]": [0, 1, 2, 3],
    "x.narrow(0, -3, 2)": [1, 2],
    "x.index_select(0, torch.tensor([2, 1]))": [2, 1],
    "x.split(3)[1]": [3],
    "x.chunk(2, dim=1)[1]": [0, 1, 2, 3],
    "torch.tensor_split(x, 2)[1]": [2, 3],
    "x.to(torch.float64).half().contiguous().data": [0, 1, 2, 3],
    "functional.relu(1 * x + torch.zeros(4)).clamp(0, 9)": [0, 1, 2, 3],
    "torch.zeros(4, 4, 4) + x.clone().mul_(1)": [0, 1, 2, 3],
    "(x + x) / 2": [0, 1, 2, 3],
    "x.flip(-1).transpose(1, 2).permute(0, 2, 1).mean(1).flatten(1)": [0, 1, 2, 3],
    "torch.cat([x, x], 1)": [0, 1, 2, 3],
    "torch.stack([x, x], dim=1)": [0, 1, 2, 3],
    "torch.cat([x[2:], x[:1], x[1][None]])": [2, 3, 0, 1],
    "torch.vstack([x[3:], x[:1]])": [3, 0],
    "nn.utils.rnn.pad_sequence([x[2], x[0]], batch_first=True)": [2, 0],
    "torch.stack([*x][::-1])": [3, 2, 1, 0],
    "copy.deepcopy(x)[2:]": [2, 3],
    "Scan(x)[2:]": [2, 3],
    "tc.split(x, 2)[1]": [2, 3],
    "tc.take(x, [2, 0])": [2, 0],
    "tc.concat([x[3:], default_collate(scans(1)), x[:2]])": [3, 0, 0, 1],
    "tc.restore_types(tc.to_plain(x), like=x)[1:]": [1, 2, 3],
    "tc.to_dtype(x, 'bf16')[1:]": [1, 2, 3],
    "tc.pack([x]).unpack()[0][1:]": [1, 2, 3],
}
NAMES = {"np": np, "functional": functional, "copy": copy, "default_collate": default_collate}


@pytest.mark.parametrize("code", FOLLOWED)
def test_what_follows_the_samples(code):
    check(eval(code, globals() | NAMES | {"x": torch.stack(scans())}), FOLLOWED[code])


MIXING = [
    "x.flip(0)",
    "x.roll(1, 0)",
    "x.transpose(0, 1)",
    "x.permute(1, 0, 2)",
    "x.sum(0)",
    "x.cumsum(0)",
    "x.sort(0).values",
    "x.max(0).values",
    "x.reshape(2, 8, 4)",
    "x[None]",
    "x[:, [0, 1, 2, 3], None, [0, 1, 2, 3]]",
    "x[x > 1]",
    "x[:, 0].T",
    "x[:, 0] @ x[:, 0]",
    "x[:1].expand(4, 4, 4) + x[:1]",
    "x[:1] + torch.zeros(4, 4, 4)",
    "x + x.flip(0)",
    "-x[0] + x",
    "torch.hstack([*x])",
    "nn.utils.rnn.pad_sequence([*x])",
    "x.transpose(torch.tensor(0), 1)",
    "(x[0].copy_(x[2]), x)[1]",
    "(y := x[0].new_zeros(2, 4, 4), y.__setitem__(1, x[1]))[0]",
    "(y := x[0].new_zeros(2, 4, 4), y[1, :2].copy_(x[1, :2]))[0]",
    "x + x[:, 0, 0]",
    "x.__setitem__(slice(None), x[:, 0, 0]) or x",
    "x + x[[1, 0, 2, 3]]",
    "x.mul_(0.5).add_(x.flip(0))",
    "x.transpose_(0, 1)",
    "x.copy_(x.flip(0))",
    "x.__setitem__(0, x[1]) or x",
    "x.__setitem__((slice(None), 0), x.flip(0)[:, 0]) or x",
    "torch.index_select(x.clone(), 1, torch.arange(4), out=x.flip(0)).flip(0)",
    "torch.stack([x, x])",
    "torch.stack([*x], 1)",
    "torch.cat([x, x[[1, 0, 2, 3]]], 1)",
    "torch.cat([x, torch.zeros(1, 4, 4)])",
    "torch.tensor_split(x, [3, 1])[2]",
    "tc.restore_types(torch.ones(3), like=x)",
]


@pytest.mark.parametrize("code", MIXING)
def test_what_may_mix_them(code):
    result = eval(code, globals() | {"x": torch.stack(scans())})
    assert (result.unit, hasattr(result[0], "number")) == ("mm", False)
    with pytest.raises(AttributeError, match="`number` is gone, since"):
        _ = result.number


def test_writing_a_samples_own_values_back_keeps_it():
    batch = torch.stack(scans())
    batch[1] *= 1
    batch[:, 0] = batch[:, 1]
    batch[batch > 9] = 0
    batch.requires_grad_().sum().backward()
    check(batch, range(4))


def random_index(draw, size):
    positions = [draw.randrange(-size, size) for _ in range(size)]
    return draw.choice(
        [
            draw.randrange(size),
            slice(draw.randrange(size), None, draw.choice([1, 2])),
            slice(None),
            None,
            ...,
            True,
            positions,
            torch.tensor(positions),
            torch.tensor(positions[0]),
            torch.tensor([positions]),
            torch.tensor(positions) > 0,
        ]
    )


def random_op(draw, x):
    first, second = (draw.randrange(-x.ndim, x.ndim) for _ in range(2))
    index = tuple(random_index(draw, 4) for _ in range(draw.randint(1, 3)))
    return draw.choice(
        [
            lambda: x[index],
            lambda: x[index],
            lambda: x[index[0]],
            lambda: x.transpose(first, second),
            lambda: x.permute(draw.sample(range(x.ndim), x.ndim)),
            lambda: x.flip(first),
            lambda: x.amax(first, draw.random() < 0.5),
            lambda: x.unsqueeze(first).squeeze(second),
            lambda: x.reshape(draw.choice([2, 4, -1]), -1),
            lambda: draw.choice(x.unbind(first)),
            lambda: draw.choice(x.split(draw.randint(1, 3), first)),
            lambda: torch.maximum(x, x.roll(1, first)),
            lambda: torch.maximum(x, x[index]),
            lambda: torch.cat([x, x[index[0]]], first),
            lambda: torch.stack([x, x.flip(second)], first),
            lambda: (x := batch_copy()).__setitem__(index, x[index].flip(0)) or x,
        ]
    )()


def batch_copy():
    return torch.stack(scans())


def test_no_chain_of_ops_gives_a_row_another_samples_value():
    told = 0
    for seed in range(3000):
        draw, x = random.Random(seed), batch_copy()
        for _ in range(3):
            try:
                x = random_op(draw, x)
            except (IndexError, RuntimeError, ValueError):
                continue
            if type(number := getattr(x, "number", None)) is not tuple:
                assert number is None or (x == number).all(), seed
                break
            told += 1
            rows = zip(tc.to_plain(x), number, strict=True)
            assert all((row == each).all() for row, each in rows), seed
    assert told > 1000


def test_a_tuple_that_all_share_and_one_that_is_set_anew_are_single_values():
    batch = torch.stack([Scan(torch.ones(1), zoom=(1, 2), label=name) for name in "ab"])
    batch.label = ("x", "y")
    assert (batch[1].zoom, batch[1].label) == ((1, 2), ("x", "y"))


def test_arrays_and_missing_attributes():
    parts = [Scan(torch.ones(1), affine=np.eye(2) * n, same=np.eye(2)) for n in (1, 2)]
    parts[0].note = "only here"
    batch = torch.stack(parts)
    assert (batch[1].affine[0, 0], batch.same.shape) == (2, (2, 2))
    with pytest.raises(AttributeError, match="only some"):
        _ = batch.note


def test_it_is_saved_as_plain_data():
    torch.save(batch_copy(), file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([Scan]):
        check(torch.load(file, weights_only=True)[1:], [1, 2, 3])


class Echo(nn.Module):
    def forward(self, x):
        return x * 1, [row.number for row in x]


def test_replicas_and_a_collector():
    parallel = tc.DataParallel(Echo(), ["cpu", "cpu"], transfer=tc.Transfer(plain=False))
    loader = DataLoader(scans(7), 3, sampler=[6, 0, 3, 1, 5, 2, 4])
    collector = tc.Collector(loader)
    for batch in loader:
        collector.add(parallel(batch))
    result, numbers = collector.result()
    check(result, numbers)
    assert numbers == [*range(7)]


def scaled(x):
    y = (x + 0).relu_().split(1)[0] * 2
    y += 2
    return y * y.scale if isinstance(y, Scan) else y


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_sees_the_class_and_the_metadata(backend):
    torch.compiler.reset()
    compiled = torch.compile(scaled, backend=backend, fullgraph=True)
    for scale in (3, 5):
        result = compiled(Scan(torch.ones(2), scale=scale))
        assert (type(result), result.scale, result.tolist()) == (Scan, scale, [4 * scale])


def test_compiled_code_follows_the_samples():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ((x * 1)[1:], x.flip(0)), backend="eager")
    for start in (0, 4):
        rest, flipped = compiled(torch.stack(scans(start=start)))
        check(rest, range(start + 1, start + 4))
        assert not hasattr(flipped, "number")
    joined = torch.compile(lambda parts: torch.stack(parts) * 1, backend="eager")(scans())
    check(joined, range(4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.qkv = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Linear(8, 24)

    def forward(self, x):
        x = self.conv((x.float() - 0.5).flip(-1) / x.new_ones(()))
        x = torch.cat([x, self.norm(x).relu_()], 1).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(x).unflatten(-1, (1, 24)).split(8, dim=-1)
        x = x + functional.scaled_dot_product_attention(q, k, v).squeeze(2)
        x[:, 0] = 1 - x[:, 1].clone().norm(dim=-1, keepdim=True)
        return x.reshape(x.size(0), -1).max(1).values


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_whole_graph_serves_batches_with_other_file_names(dynamic):
    torch.compiler.reset()
    model, counter = Block(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=dynamic)
    counts = []
    for unit in ("mm", "cm", "m"):
        batch = torch.stack(
            [Scan(torch.rand(3, 2, 2), path=f"{unit}{n}", unit=unit) for n in range(5)]
        )
        result, expected = compiled(batch), model(batch)
        result.sum().backward()
        torch.testing.assert_close(tc.to_plain(result), tc.to_plain(expected))
        assert (type(result), result.unit, hasattr(result, "path")) == (Scan, unit, False)
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1


def mixes_in_place(x):
    y = x * 1
    y += x.flip(0)
    return y


def assigns(x):
    y = x * 1
    y[:, 0] = 5
    return y


def residual(x):
    y = x * 1
    y += x @ torch.ones(4, 4)
    return y


IN_ONE_GRAPH = [
    mixes_in_place,
    assigns,
    residual,
    lambda x: torch.cat([x, x * 2], 1),
    lambda x: x[:, torch.tensor([0, 1])],
    lambda x: x - x.mean(0),
]
WITH_A_BREAK = [
    lambda x: [row * row.number for row in x * 1][2],
    lambda x: x[torch.tensor([2, 0])].sin().cos(),
    lambda x: -x[0] + x,
]


@pytest.mark.parametrize("function", IN_ONE_GRAPH + WITH_A_BREAK)
def test_compiled_code_gives_what_eager_code_gives(function):
    def seen(result):
        return type(result), result.unit, getattr(result, "number", None), result.tolist()

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=function in IN_ONE_GRAPH)
    for start in (0, 4, 1):
        batch = torch.stack(scans(start=start))
        assert seen(compiled(batch)) == seen(function(batch))


def test_an_index_inside_vmap():
    batch = batch_copy()
    assert torch.vmap(lambda index: batch[index])(torch.tensor([2, 0]))[0].max() == 2


def test_with_fastais_class_as_an_earlier_base():
    from fastai.data.load import fa_collate
    from fastai.torch_core import TensorImage

    class Both(TensorImage, tc.TypedTensor):
        pass

    items = [Both(torch.full((2,), float(n)), number=n) for n in range(3)]
    in_a_worker = next(
        iter(
            DataLoader(
                items, 3, num_workers=1, collate_fn=lambda x: [y.number for y in default_collate(x)]
            )
        )
    )
    assert in_a_worker == [0, 1, 2]
    for batch in (torch.stack(items), fa_collate(items), tc.collate(items)):
        assert [row.number for row in batch * 2] == [0, 1, 2]
        assert (batch[2].number, hasattr(batch.flip(0), "number")) == (2, False)
