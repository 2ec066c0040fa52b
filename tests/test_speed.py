"""speed_up gives the stock loader's batches, bit for bit. This file needs only torchvision."""

import copy
import itertools
import os
import pickle
import random
import subprocess
import sys
import weakref
from collections.abc import Sized

import cached as data
import numpy as np
import pytest
import torch
from cached import log, no_warning, temp  # noqa: F401
from pictures import counting, decodes, write_folder
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder, VisionDataset
from torchvision.transforms import v2

from tensorcast import (
    CachedDataset,
    Collector,
    DeviceLoader,
    PooledCollate,
    TensorcastError,
    named_tensors,
    speed_up,
)

COUNT, NORMAL = 22, ([0.4, 0.5, 0.6], [0.2, 0.3, 0.1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), COUNT)


class Files(Dataset):
    "Item `i` is `finish(self, image, i)`."

    def __init__(self, folder, tfms, finish=None, log=None):
        self.files, self.tfms, self.finish, self.log = sorted(folder.glob("*/*")), tfms, finish, log

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        image = Image.open(self.files[index]).convert("RGB")
        return self.finish(self, image, index) if self.finish else (self.tfms(image), index)


def seeded(loader, epochs=3):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    return [list(loader) for _ in range(epochs)], torch.rand(1), random.random(), np.random.rand()


def assert_same(ours, stock):
    found, expected = seeded(ours), seeded(stock)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    forms = [[(type(x), x.stride()) for _, x in named_tensors(each)] for each in (found, expected)]
    assert forms[0] == forms[1]


def compare(make, **options):
    "Three epochs both ways. It gives the repr of the fast loader's dataset."
    ours, stock = (DataLoader(make(), 5, shuffle=True, **options) for _ in range(2))
    assert_same(ours := speed_up(ours), stock)
    return repr(ours.dataset)


def floats(lib):
    return [lib.ToTensor(), lib.Normalize(*NORMAL)]


def new_floats():
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMAL)]


def sometimes(image):
    return image.rotate(90) if image.width == 41 and random.random() < 0.5 else image


RECIPES = {  # How many of the last steps are fused
    "4 crop": lambda t: [t.RandomResizedCrop(16), t.RandomHorizontalFlip(), *floats(t)],
    "3 a narrow crop": lambda t: [
        t.RandomResizedCrop((9, 20), (0.9, 3), (0.1, 0.2), t.InterpolationMode.BICUBIC),
        t.RandomCrop(8, 1),
        *floats(t),
    ],
    "0 bytes": lambda t: [t.RandomResizedCrop(8, interpolation=0), t.PILToTensor()],
    "4 validation": lambda t: [t.Resize(20), t.CenterCrop(16), *floats(t)],
    "4 padded": lambda t: [t.RandomCrop(16, 4), t.RandomHorizontalFlip(0.3), *floats(t)],
    "3 grey": lambda t: [
        t.Grayscale(),
        t.RandomCrop(30, (1, 2), fill=9),
        t.ToTensor(),
        t.Normalize([0.5], [0.2]),
    ],
    "2 erased": lambda t: [
        t.RandomCrop(44, pad_if_needed=True),
        t.ColorJitter(0.3),
        *floats(t),
        t.RandomErasing(),
    ],
    "3 nested": lambda t: [t.Compose([t.Resize((16, 16))]), t.TrivialAugmentWide(), *new_floats()],
    "1 a function": lambda t: [t.ToTensor(), t.Resize((8, 8)), lambda x: x * 2],
    "0 bfloat16": lambda t: [t.RandomCrop(8), t.PILToTensor(), t.ConvertImageDtype(torch.bfloat16)],
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lib", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_torchvisions_recipes(folder, name, lib, workers):
    shown = compare(
        lambda: ImageFolder(folder, lib.Compose(RECIPES[name](lib))), num_workers=workers
    )
    assert f"cache: {COUNT} items" in shown
    fused = [line.count(",") + 1 for line in shown.splitlines() if "fused:" in line]
    assert max(fused, default=0) == int(name[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_nothing_is_fused_under_another_default_dtype(folder, dtype):
    torch.set_default_dtype(dtype)
    try:
        steps = [v1.RandomCrop(16), v1.RandomHorizontalFlip(0.3), v1.ToTensor()]
        assert "fused" not in compare(lambda: ImageFolder(folder, v1.Compose(steps)))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_random_crop_whose_size_was_set_to_a_number(folder):
    (steps := recipe()).transforms[0].size = 12  # torchvision then resizes the shorter side
    stock = DataLoader(ImageFolder(folder, steps), 1)
    assert_same(ours := speed_up(stock), stock)
    assert f"cache: {COUNT} items" in repr(ours.dataset)


def recipe(lib=v1, size=16):
    return lib.Compose([lib.RandomResizedCrop(size), lib.RandomHorizontalFlip(), *floats(lib)])


def segmented(self, image, index):
    mask = tv_tensors.Mask(torch.arange(30 * image.width).view(30, -1) % 7)
    image, mask = self.tfms(image, mask)
    return {"image": image, "mask": mask}


def detected(self, image, index):
    boxes = tv_tensors.BoundingBoxes(
        [[1, 2, 20, 25], [9, 9, 30, 28]], format="XYXY", canvas_size=image.size[::-1]
    )
    return self.tfms(image, {"boxes": boxes, "labels": torch.tensor([index, 1])})


def substituted(self, image, index):
    return self[random.randrange(4)] if index == 7 else (self.tfms(image), index)


def joint():
    return v2.Compose(
        [v2.Resize((24, 24)), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), *new_floats()]
    )


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


class Paired(VisionDataset):
    def __init__(self, folder):
        super().__init__(transform=recipe(), target_transform=lambda y: y + 1)
        self.files = Files(folder, lambda image: image).files

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transforms(Image.open(self.files[index]), index)


def chained(folder, log):
    pipelines = {"crop": v1.Compose([v1.RandomCrop(16)]), "floats": v1.Compose(floats(v1))}
    return Files(folder, pipelines, lambda d, x, i: d.tfms["floats"](d.tfms["crop"](x)), log)


DATASETS = {
    "segmentation": lambda f, log: Files(f, joint(), segmented, log),
    "detection": lambda f, log: Files(f, joint(), detected, log),
    "two calls": lambda f, log: Files(f, recipe(), lambda d, x, i: [d.tfms(x), d.tfms(x)], log),
    "two views": lambda f, log: Files(f, TwoViews(recipe()), lambda d, x, i: (*d.tfms(x), i), log),
    "two pipelines": chained,
    "a function": lambda f, log: Files(f, lambda x: recipe()(x), log=log),
    "a rare draw": lambda f, log: Files(f, v1.Compose([sometimes, recipe()]), log=log),
    "a random substitute": lambda f, log: Files(f, recipe(), substituted, log),
    "no pipeline": lambda f, log: Files(f, None, lambda d, x, i: np.array(x)[:9, :9], log),
    "a fixed result that is used": lambda f, log: Files(
        f, v1.Compose([v1.CenterCrop(8), v1.ToTensor()]), lambda d, x, i: d.tfms(x) * 2, log
    ),
    "torchvision's pair": lambda f, log: Paired(f),
    "joined": lambda f, log: Subset(
        ConcatDataset([Files(f, recipe(), log=log), Files(f, recipe(v2), log=log)]), range(9, 40)
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.slow
def test_hand_written_datasets_decode_once(folder, name, workers, log):
    ours, stock = (
        DataLoader(DATASETS[name](folder, log), 5, True, num_workers=workers) for _ in "12"
    )
    assert_same(ours := speed_up(ours), stock)
    assert decodes(ours) == 0


def with_one_state(self, image, index):
    state = torch.get_rng_state()
    first = self.tfms(image)
    torch.set_rng_state(state)
    return first, self.tfms(image)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_may_draw_from_a_generator_that_the_fetch_seeds(folder, workers):
    def make():
        own = random.Random()
        steps = v1.Compose(
            [lambda image: image.rotate(90 * own.random()), v1.Resize((8, 8)), *floats(v1)]
        )
        return Files(folder, steps, lambda d, x, i: (own.seed(i), d.tfms(x))[1])

    assert f"{COUNT} items" in compare(make, num_workers=workers)


def with_one_seed(self, image, index):
    seed = random.randrange(1000)
    return [(torch.manual_seed(seed), self.tfms(image))[1] for _ in range(2)]


def swallowing(self, image, index):
    try:
        return torch.flip(self.tfms(image), [0])
    except BaseException:
        return torch.zeros(3, 16, 16)


def resizing(self, image, index):
    self.tfms.transforms[1].p = index % 2
    return self.tfms(image)


USES = {
    "a method": lambda d, x, i: d.tfms(x).double(),
    "for one item": lambda d, x, i: d.tfms(x) * 2 if i == 13 else d.tfms(x),
    "isinstance": lambda d, x, i: (y := d.tfms(x), isinstance(y, torch.Tensor)),
    "NumPy": lambda d, x, i: np.asarray(d.tfms(x)),
    "a later draw": lambda d, x, i: (d.tfms(x), torch.rand(1)),
    "one state": with_one_state,
    "one seed": with_one_seed,
    "a swallowed error": swallowing,
    "a step that is set": resizing,
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_a_dataset_may_do_anything_with_the_result(folder, use, workers):
    shown = compare(lambda: Files(folder, recipe(), USES[use]), num_workers=workers)
    assert f"{COUNT} items" in shown


def occluding(self, image, index):
    clean = self.tfms(image)
    if index % 5 == 4:
        image.paste(0, (0, 0, 30, 30))
    return clean, self.tfms(image)


def closing(self, image, index):
    with Image.open(self.files[index]) as opened:
        return self.tfms(opened)


@pytest.mark.parametrize("finish", [occluding, closing])
def test_an_argument_may_be_edited_or_closed_after_the_call(folder, finish):
    assert f"{COUNT} items" in compare(lambda: Files(folder, recipe(), finish), num_workers=1)


def rarely_in_place(image, target):
    if random.random() < 0.1:
        target["x"] = -target["x"]
    return torch.zeros(1), target


def with_a_target(self, image, index):
    image, _ = self.tfms(image, target := {"x": torch.tensor(index)})
    return image, target["x"]


def until_some_are_left(self, image, index):
    while True:
        if len(boxes := self.tfms(image)):
            return boxes[0]


def setting_a_step(self, image, index):
    self.flip.p = index % 2
    return self.tfms(image)


def holding_a_step(folder):
    dataset = Files(folder, recipe(), setting_a_step)
    dataset.flip = dataset.tfms.transforms[1]
    return dataset


def with_a_counter(self, image, index):
    self.seen = getattr(self, "seen", 0) + 1
    return self.tfms(image), self.seen


EFFECTS = {
    "a target edited in place": lambda f: Files(f, rarely_in_place, with_a_target),
    "a loop": lambda f: Files(f, lambda x: [1] * random.randrange(3), until_some_are_left),
    "a step that it holds": holding_a_step,
    "a counter": lambda f: Files(f, recipe(), with_a_counter),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", EFFECTS)
def test_a_dataset_may_have_side_effects(folder, name, workers):
    assert "Pillow's decoding" in compare(lambda: EFFECTS[name](folder), num_workers=workers)


def test_no_class_joins_the_users_registry_and_a_length_is_not_needed(folder):
    class Registered(Files):
        def __init_subclass__(cls):
            raise AssertionError

        def __len__(self):
            raise NotImplementedError

    stock = DataLoader(Registered(folder, recipe()), 5, sampler=range(9))
    assert_same(speed_up(stock), stock)


class Scaling:
    factor = 1

    def __call__(self, items):
        return torch.tensor(items) * self.factor


class ScalingLoader(DataLoader, Scaling):
    def __init__(self):
        super().__init__(range(2), 2, num_workers=1, collate_fn=self.__call__)


def test_a_collate_object_or_method_can_still_be_set():
    own, plain = (
        speed_up(ScalingLoader()),
        speed_up(DataLoader(range(2), 2, num_workers=1, collate_fn=Scaling())),
    )
    own.factor = plain.collate_fn.factor = 3
    assert (isinstance(plain.collate_fn, Scaling), type(plain.collate_fn)) == (True, PooledCollate)
    assert [next(iter(x)).tolist() for x in (own, plain, pickle.loads(pickle.dumps(plain)))] == [
        [0, 3]
    ] * 3


def test_a_step_with_a_generator_that_cannot_be_seen_is_not_frozen(folder):
    steps = v1.Compose(
        [
            lambda x: x.point(np.random.default_rng().integers(256, size=768).tolist()),
            v1.CenterCrop(8),
            v1.ToTensor(),
        ]
    )
    loader = speed_up(DataLoader(ImageFolder(folder, steps), COUNT))
    assert not next(iter(loader))[0].equal(next(iter(loader))[0])


def test_an_error_in_a_step_is_the_datasets_to_raise_or_handle(folder):
    def handling(self, image, index):
        try:
            return self.tfms(image)
        except ValueError:
            return torch.zeros(3, 30, 41)

    steps = v1.Compose([v1.RandomHorizontalFlip(), v1.RandomCrop((30, 41)), v1.ToTensor()])
    compare(lambda: Files(folder, steps, handling))
    with pytest.raises(ValueError, match="larger than input"):
        list(speed_up(DataLoader(Files(folder, steps), 5)))


@pytest.mark.parametrize("workers", [0, 1])
def test_it_follows_changes_and_a_new_augmentation_keeps_the_cache(folder, workers, log):
    ours, stock = (
        DataLoader(Files(folder, recipe(), log=log), 5, num_workers=workers) for _ in "12"
    )
    original, ours = ours.dataset, speed_up(ours)
    list(ours)
    for change in (
        lambda d: setattr(d, "tfms", recipe(size=12)),
        lambda d: setattr(d.tfms.transforms[0], "size", (8, 8)),
        lambda d: d.tfms.transforms[-1].mean.__setitem__(0, 0.1),
        lambda d: d.tfms.transforms.insert(1, v1.RandomRotation(9)),
    ):
        change(ours.dataset), change(stock.dataset)
        assert decodes(ours) == 0
        assert_same(ours, stock)
    assert original.tfms is ours.dataset.tfms
    NORMAL[0][0] = 0.4


def test_the_loader_and_the_dataset_are_left_as_they_were(folder):
    class Own(DataLoader):
        pass

    stock = Own(dataset := Subset(ImageFolder(folder, recipe()), range(9)), 4, num_workers=1)
    before = [dict(vars(each)) for each in (stock, dataset, dataset.dataset)]
    list(ours := speed_up(stock))
    assert [vars(each) for each in (stock, dataset, dataset.dataset)] == before
    assert (type(ours), speed_up(ours) is ours, ours.dataset.dataset) == (
        Own,
        True,
        dataset.dataset,
    )
    assert isinstance(ours.dataset, Subset)
    assert speed_up(ours, exact=False).dataset._fetch_cache.dataset is dataset


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy(folder, clone):
    ours = speed_up(stock := DataLoader(ImageFolder(folder, recipe()), 5, num_workers=1))
    list(ours)
    assert b"tensorcast._" not in pickle.dumps(ours)
    assert_same(clone(ours), stock)


@pytest.mark.parametrize("bound", [1, 60_000])
def test_without_room_it_still_fuses(folder, bound):
    stock = DataLoader(ImageFolder(folder, recipe()), 5, num_workers=1)
    with data.said() as said:
        assert_same(ours := speed_up(stock, max_bytes=bound), stock)
    assert (["is full" in each for each in said], "fused:" in repr(ours.dataset)) == ([True], True)


@pytest.mark.parametrize("lib", [v1, v2])
@pytest.mark.parametrize("mode", ["BILINEAR", "BICUBIC", "NEAREST"])
def test_not_exact_differs_by_rounding_and_keeps_the_draws_and_the_masks(folder, lib, mode):
    steps = lib.Compose(
        [lib.RandomResizedCrop(23, interpolation=v1.InterpolationMode[mode]), lib.PILToTensor()]
    )
    stock = DataLoader(
        Files(folder, steps, lambda d, x, i: (d.tfms(x), d.tfms(x.convert("L")))), COUNT
    )
    ([[(images, masks)]], *draws), ([[expected]], *others) = (
        seeded(speed_up(stock, exact=False), 1),
        seeded(stock, 1),
    )
    most = (images.int() - expected[0]).abs().max()
    assert (draws, masks.equal(expected[1])) == (others, True)
    assert most <= {"BILINEAR": 1, "BICUBIC": 4, "NEAREST": 0}[mode]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(7))


def test_what_it_cannot_speed_up_it_leaves_alone():
    stream = speed_up(DataLoader(Stream(), 4, num_workers=1))
    assert (isinstance(stream.dataset, Stream), isinstance(stream.dataset, Sized)) == (True, False)
    assert [x.tolist() for x in stream][-1] == [4, 5, 6]
    assert "nothing so far" in compare(lambda: TensorDataset(torch.arange(9)))
    assert "nothing so far" in compare(lambda: data.Made(9, lambda index: random.random()))
    unbatched = DataLoader([[1, 2], [3, 4]], None, num_workers=1)
    assert list(speed_up(unbatched)) == list(unbatched)
    lambdas = speed_up(DataLoader(data.Made(3, lambda index: lambda: index), 3, collate_fn=list))
    assert [each() for each in next(iter(lambdas))] == [0, 1, 2]
    with pytest.raises(TensorcastError, match=r"speed_up\(DataLoader"):
        speed_up([1, 2])


class Pictures(IterableDataset):
    "Shuffles its open images in a buffer, as webdataset does."

    def __init__(self, folder):
        self.files, self.tfms = sorted(folder.glob("*/*")), recipe()

    def __len__(self):
        return len(self.files)

    def __iter__(self):
        waiting = []
        for file in self.files:
            waiting.append(Image.open(file).convert("RGB"))
            if len(waiting) > 3:
                yield self.tfms(waiting.pop(random.randrange(4)))
        yield from map(self.tfms, waiting)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_images_are_decoded_once(folder, workers):
    stock = DataLoader(Pictures(folder), 5, num_workers=workers)
    assert_same(ours := speed_up(stock), stock)
    assert (decodes(ours), len(ours), len(pickle.loads(pickle.dumps(ours)))) == (0, 5, 5)


def test_images_after_a_long_run_of_other_items_are_still_remembered(folder):
    dataset = ConcatDataset(
        [[(torch.zeros(3, 16, 16), 0)] * 2000, *[Files(folder, recipe())] * 120]
    )
    ours = speed_up(DataLoader(dataset, 50))
    assert (decodes(ours) < 2100, f"{COUNT} items" in repr(ours.dataset)) == (True, True)


def test_state_outside_the_dataset_and_a_replaced_file_take_effect(tmp_path, monkeypatch):
    def labelled(self, image, index):
        return self.tfms(image), int(os.getenv("LABEL", 0))

    stock = DataLoader(Files(write_folder(tmp_path, 6), recipe(), labelled), 4, num_workers=1)
    assert_same(ours := speed_up(stock), stock)
    monkeypatch.setenv("LABEL", "1")
    Image.new("RGB", (20, 20), "red").save(tmp_path / "0/0.jpg")
    assert_same(ours, stock)


def test_loaders_and_folds_share_their_entries(folder):
    list(first := speed_up(DataLoader(ImageFolder(folder, recipe()), 5)))
    fold = Subset(ImageFolder(folder, recipe(v2, 9)), range(9))
    assert decodes(speed_up(DataLoader(fold, 4, num_workers=1))) == 0
    assert f"{COUNT} items" in repr(first.dataset)


def test_large_photographs_that_are_resized_first_keep_only_the_result(tmp_path):
    steps = v1.Compose([v1.Resize(20), v1.RandomCrop(16), *floats(v1)])
    stock = DataLoader(ImageFolder(write_folder(tmp_path, 8, (800, 600)), steps), 3, num_workers=1)
    assert_same(ours := speed_up(stock), stock)
    assert (decodes(ours), ours.dataset._fetch_cache.store.usage() < (8, 20_000)) == (0, True)


def test_it_can_be_asked_again_with_other_options(folder):
    rough = speed_up(DataLoader(ImageFolder(folder, recipe()), 5), exact=False, max_bytes=1e8)
    options = speed_up(rough, exact=True).dataset._fetch_cache.options
    assert (options.exact, options.max_bytes) == (True, 1e8)


def keeping(self, image, index):
    "Keeps each result, and later gives that or changes it."
    kept = vars(self).setdefault("kept", {})
    return kept[index].add_(1) if index in kept else kept.setdefault(index, self.tfms(image))


def mixing(items):
    batch = default_collate(items)
    batch.mul_(0.5)
    return batch + torch.stack(items[::-1])


ROWS = {
    "as it is": lambda d, x, i: d.tfms(x),
    "in place": lambda d, x, i: d.tfms(x).mul_(i),
    "turned in place": lambda d, x, i: d.tfms(x).transpose_(1, 2),
    "a turned view": lambda d, x, i: d.tfms(x).mT if i % 5 == 0 else d.tfms(x),
    "copied at times": lambda d, x, i: d.tfms(x) * 2 if i % 4 == 0 else d.tfms(x),
    "twice": lambda d, x, i: (y := d.tfms(x), y),
    "two views": lambda d, x, i: [d.tfms(x), d.tfms(x)][:: 1 if i % 7 else -1],
    "kept": keeping,
}


@pytest.mark.parametrize("name", [*ROWS, "a collate function"])
def test_what_is_written_straight_into_the_batch_is_the_batchs_own(folder, name):
    def epochs(loader):
        torch.manual_seed(0)
        found = []
        for batch in itertools.chain(loader, loader, loader):
            for _, tensor in named_tensors(batch, remove_duplicate=False):
                found.append(tensor.clone())
                tensor.zero_()
        return found

    options = {"num_workers": 1, "persistent_workers": True}
    options["collate_fn"] = None if name in ROWS else mixing
    dataset = Files(folder, recipe(size=48), ROWS.get(name, ROWS["as it is"]))
    ours, stock = (DataLoader(dataset, 5, shuffle=True, **options) for _ in "12")
    torch.testing.assert_close(epochs(speed_up(ours)), epochs(stock), rtol=0, atol=0)


def test_fused_results_are_never_stacked(folder):
    loader = speed_up(DataLoader(ImageFolder(folder, recipe(size=48)), 5, num_workers=1))
    with counting(torch, "stack") as stacks:
        assert len(list(loader)) == 5
    assert stacks == [0]


def test_a_cached_dataset_does_the_same(folder):
    dataset = ImageFolder(folder, recipe())
    assert_same(DataLoader(cached := CachedDataset(dataset), 5), DataLoader(dataset, 5))
    assert (f"{COUNT} items" in repr(cached), speed_up(DataLoader(cached)).dataset) == (
        True,
        cached,
    )


class Doubled(CachedDataset):
    def __getitems__(self, indices):
        return [(image * 2, label) for image, label in super().__getitems__(indices)]


def test_a_cached_dataset_converts_into_the_pool_unless_its_items_are_used(folder):
    def loader(dataset):
        return DataLoader(dataset, 5, num_workers=1, collate_fn=PooledCollate())

    def doubled(item):
        return item[0] * 2, item[1]

    dataset = ImageFolder(folder, v1.Compose([v1.CenterCrop(8), *floats(v1)]))
    assert_same(loader(CachedDataset(dataset)), DataLoader(dataset, 5, num_workers=1))
    for each in (Doubled(dataset), CachedDataset(dataset, doubled)):
        assert_same(loader(each), DataLoader([*map(doubled, dataset)], 5, num_workers=1))


def test_a_device_loader_wraps_it_and_a_collector_follows_it(folder):
    dataset = Files(folder, recipe())
    stock = DataLoader(dataset, 5, sampler=DistributedSampler(dataset, 1, 0), num_workers=1)
    for loader in (DeviceLoader(speed_up(stock), "cpu"), speed_up(DeviceLoader(stock, "cpu"))):
        assert_same(loader, stock)
        collector = Collector(loader)
        for _, ids in loader:
            collector.add(ids)
        assert collector.result().tolist() == list(range(COUNT))


CELL = """
import dataclasses, torch, tensorcast as tc
from torchvision import transforms
@dataclasses.dataclass
class Batch: x: torch.Tensor
class Triples(torch.utils.data.Dataset):
    transform = None
    def __len__(self): return 4
    def __getitem__(self, i): return Batch(self.transform(torch.tensor(i)))
data = Triples()
data.transform = transforms.Compose([lambda x: 3 * x])
options = dict(num_workers=1, multiprocessing_context="{}")
options["collate_fn"] = lambda items: Batch(torch.stack([each.x for each in items]))
loader = torch.utils.data.DataLoader(data, 2, **options)
loader = tc.speed_up(loader, version=1)
for _ in range(2):
    assert [(type(b), b.x.tolist()) for b in loader] == [(Batch, [0, 3]), (Batch, [6, 9])]
assert "4 items" in repr(loader.dataset) and type(loader.dataset[1]) is Batch
"""


JOB = """
import sys, torch, tensorcast
from torchvision import datasets, transforms as T
steps = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
images = datasets.ImageFolder(sys.argv[1], steps)
options = dict(num_workers=1, multiprocessing_context=sys.argv[2])
options["persistent_workers"] = sys.argv[2] == "spawn"
def epochs(loader):
    torch.manual_seed(0)
    return torch.cat([x for _ in range(2) for x, _ in loader])
ours = tensorcast.speed_up(torch.utils.data.DataLoader(images, 4, **options))
options["multiprocessing_context"] = "fork"
assert epochs(ours).equal(epochs(torch.utils.data.DataLoader(images, 4, **options)))
print(ours.dataset)
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_kernels_reach_the_workers_of_the_second_epoch(folder, method):
    command = [sys.executable, "-c", JOB, folder, method]
    shown = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert (f"{COUNT} items" in shown, "kernels: on" in shown) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_main_module_that_workers_cannot_import(method):
    result = subprocess.run(
        [sys.executable, "-c", CELL.format(method)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("size", [15, 16])
def test_a_product_of_a_fused_result_has_the_same_bits(size, tmp_path):
    weights = torch.rand(9, 3 * size * size)
    steps = v1.Compose([v1.CenterCrop(size), v1.ToTensor()])
    dataset = ImageFolder(write_folder(tmp_path, 8), lambda x: weights @ steps(x).flatten())
    loader = DataLoader(dataset, 4, num_workers=1)
    for (found, _), (expected, _) in zip(speed_up(loader), loader, strict=True):
        assert torch.equal(found, expected)


class Counted(IterableDataset):
    def __iter__(self):
        return iter(range(4))

    def __len__(self):
        raise ValueError("it would have to count")


def test_a_streams_length_is_not_asked_for():
    assert [batch.item() for batch in speed_up(DataLoader(Counted()))] == [0, 1, 2, 3]


def test_a_dataset_keeps_its_own_cache_and_may_hold_a_dead_proxy():
    dataset = data.Made(4, int)
    dataset._cache, dataset.trainer = {"own": 1}, weakref.proxy(data.Made(0, int))
    loader = speed_up(DataLoader(dataset, 4))
    assert (next(iter(loader)).tolist(), loader.dataset._cache) == ([0, 1, 2, 3], {"own": 1})


def test_arguments_that_can_do_nothing_are_named():
    with data.said() as texts:
        speed_up(DataLoader(Counted()), version=1)
        speed_up(DataLoader(CachedDataset(data.Made(4, int))), max_bytes=1e6)
    assert ["no index" in texts[0], "has a cache already" in texts[1]] == [True, True]
