"""Images scaled and padded to few shapes, and decoded ahead of time on threads."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from shoehorn.convert import read_picture
from shoehorn.convert._system import usable_cores

from ..._data import prefetched
from ..._layers import Tree
from ..._training import Settings
from ..model import DIFFICULT, Canvas, Objects, Picture
from .examples import Example

_THREADS = min(12, max(2, usable_cores()))


class ImageLoader:
    """Pads each image to a canvas, so that the step compiles for two shapes at most.

    Landscape images share one canvas and portrait ones another, each just large enough.
    """

    def __init__(self, examples: Sequence[Example], settings: Settings) -> None:
        self.examples, self._settings = examples, settings
        self._labels = {name: label for label, name in enumerate(settings.classes, 1)}
        self.most_objects = max(1, *(len(example.names) for example in examples))
        sizes = {self.scaled_size(example) for example in examples}
        landscape = [(height, width) for height, width in sizes if height < width]
        portrait = [(height, width) for height, width in sizes if height >= width]
        canvases = []
        for group in filter(None, (landscape, portrait)):
            heights, widths = zip(*group, strict=True)
            canvases.append((max(heights), max(widths)))
        # Square images need no canvas of their own.
        if _canvas_holds(canvases[0], canvases[-1]):
            canvases = canvases[:1]
        self.canvases = sorted(canvases, key=lambda canvas: -canvas[0] * canvas[1])
        """The largest first."""

    def scaled_size(self, example: Example) -> tuple[int, int]:
        """The image's height and width as the network sees it."""
        (_, short, long), sides = self._settings.image_shape, (example.height, example.width)
        scale = min(short / min(sides), long / max(sides))
        return max(1, round(scale * example.height)), max(1, round(scale * example.width))

    def in_order(self) -> Iterator[Picture]:
        return prefetched((partial(self._picture, example) for example in self.examples), _THREADS)

    def shuffled(self, steps: range) -> Iterator[tuple[Picture, Objects]]:
        """The steps' examples. An epoch's order depends only on the seed and its number."""
        count, settings = len(self.examples), self._settings

        def tasks() -> Iterator[Callable[[], tuple[Picture, Objects]]]:
            for epoch in range(steps.start // count, -(-steps.stop // count)):
                rng, first = np.random.default_rng((settings.seed, epoch)), epoch * count
                order = rng.permutation(count)
                flipped = rng.integers(0, 1 + settings.recipe.flip, count, bool)
                for place in range(max(steps.start - first, 0), min(steps.stop - first, count)):
                    yield partial(self._batch, self.examples[order[place]], flipped[place])

        return prefetched(tasks(), _THREADS)

    def _picture(self, example: Example, flipped: bool = False) -> Picture:
        height, width = size = self.scaled_size(example)
        pixels = read_picture(example.image, (3, height, width))
        canvas_size = next(canvas for canvas in self.canvases if _canvas_holds(canvas, size))
        canvas = np.zeros((3, *canvas_size), np.uint8)
        canvas[:, :height, :width] = pixels[:, :, ::-1] if flipped else pixels
        return Picture(canvas, np.array([width, height], np.float32))

    def _batch(self, example: Example, flipped: bool) -> tuple[Picture, Objects]:
        picture, count = self._picture(example, flipped), len(example.names)
        boxes: Tree = np.zeros((self.most_objects, 4), np.float32)
        boxes[:count] = example.boxes * np.tile(picture.extent / (example.width, example.height), 2)
        if flipped:
            boxes[:count, [0, 2]] = picture.extent[0] - boxes[:count, [2, 0]]
        labels: Tree = np.zeros(self.most_objects, np.int32)
        # If a damaged picture was mended before a resume, it may have a class that the run lacks.
        known = [self._labels.get(name, DIFFICULT) for name in example.names]
        labels[:count] = np.where(example.difficult, DIFFICULT, known)
        return picture, Objects(boxes, labels)


def _canvas_holds(canvas: Canvas, size: tuple[int, int]) -> bool:
    return canvas[0] >= size[0] and canvas[1] >= size[1]
