"""The converters' command lines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from . import _cifar, _mean, _mnist
from ._container import DataError, describe
from ._output import Shard

_SOURCE = click.Path(exists=True, file_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("src", type=_SOURCE)
@click.argument("out", type=_FOLDER)
@click.argument(
    "shards", nargs=-1, type=click.IntRange(min=1), metavar="[TRAIN_SHARDS TEST_SHARDS]"
)
def convert_cifar10(src: Path, out: Path, shards: tuple[int, ...]) -> None:
    """Convert CIFAR-10's binary edition in SRC to shards in OUT, by default one of each split."""
    if len(shards) not in (0, 2):
        raise click.UsageError("Give both TRAIN_SHARDS and TEST_SHARDS, or neither.")
    with _errors_as_messages(out):
        _list(out, _cifar.convert_cifar10(src, out, *(shards or (1, 1))))


@click.command()
@click.argument("src", type=_SOURCE)
@click.argument("out", type=_FOLDER)
def convert_mnist(src: Path, out: Path) -> None:
    """Convert the four IDX files of MNIST in SRC, gzipped or not, to images and labels in OUT."""
    with _errors_as_messages(out):
        _list(out, _mnist.convert_mnist(src, out))


@click.command()
@click.argument("images", nargs=-1, required=True, type=_FILE)
@click.argument("out", type=_FILE)
def compute_image_mean(images: tuple[Path, ...], out: Path) -> None:
    """Write the mean of all the IMAGES files to OUT."""
    with _errors_as_messages(out):
        mean = _mean.compute_image_mean(images, out)
    channels = ", ".join(f"{value:.3f}" for value in mean.mean((1, 2)))
    click.echo(f"{out}: {describe(mean.shape)}, channel means {channels}")


def _list(out: Path, shards: Sequence[Shard]) -> None:
    for shard in shards:
        header = shard.header
        click.echo(
            f"{out / shard.images_name}: {header.records:,} images of {describe(header.shape)}"
        )


@contextmanager
def _errors_as_messages(out: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"{error.filename or out}: {error.strerror}.") from None
