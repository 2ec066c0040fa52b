"""The batches that the benchmarks share."""

from typing import Any

import torch


def detection_sample(index: int, side: int = 64) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    boxes = 1 + index % 7
    image = torch.zeros(3, side - index % 8, side, dtype=torch.uint8)
    return image, {
        "boxes": torch.zeros(boxes, 4),
        "labels": torch.zeros(boxes, dtype=torch.int64),
        "area": torch.zeros(boxes),
        "image_id": torch.tensor([index]),
    }


def collate_detection(samples: list[Any]) -> tuple[list[Any], ...]:
    return tuple(map(list, zip(*samples, strict=True)))


def detection_batch() -> tuple[list[Any], ...]:
    return collate_detection([detection_sample(index) for index in range(16)])
