"""The data tools' command lines.

Each imports only what it uses, since NumPy and Pillow take as long to load as CIFAR-10 to convert.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from . import _datasets
from ._errors import DataError
from ._format import shape_text
from ._output import Shard

_SOURCE = click.Path(exists=True, path_type=Path)
_SOURCE_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_seed = click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Sets the shuffle."
)
_force = click.option(
    "--force", is_flag=True, help="Replace another data set, or the only copy of some data."
)


@click.command()
@click.argument("src", type=_SOURCE)
@click.argument("out", type=_FOLDER)
@click.argument("shards", nargs=-1, type=_COUNT, metavar="[TRAIN_SHARDS TEST_SHARDS]")
@_force
def convert_cifar10(src: Path, out: Path, shards: tuple[int, ...], force: bool) -> None:
    """Convert CIFAR-10's binary edition to shards in OUT, by default one of each split.

    SRC is cifar-10-binary.tar.gz, the folder that it unpacks to, or a folder that holds either.
    """
    if len(shards) not in (0, 2):
        raise click.UsageError("Give both TRAIN_SHARDS and TEST_SHARDS, or neither.")
    with _errors_as_messages(out):
        _print_shards(out, _datasets.convert_cifar10(src, out, *(shards or (1, 1)), force=force))


@click.command()
@click.argument("src", type=_SOURCE)
@click.argument("out", type=_FOLDER)
@_force
def convert_cifar100(src: Path, out: Path, force: bool) -> None:
    """Convert CIFAR-100's binary edition to images and fine labels in OUT.

    SRC is cifar-100-binary.tar.gz, the folder that it unpacks to, or a folder that holds either.
    """
    with _errors_as_messages(out):
        _print_shards(out, _datasets.convert_cifar100(src, out, force=force))


@click.command()
@click.argument("src", type=_SOURCE)
@click.argument("out", type=_FOLDER)
@_force
def convert_mnist(src: Path, out: Path, force: bool) -> None:
    """Convert MNIST, Fashion-MNIST, KMNIST or EMNIST to images and labels in OUT.

    SRC is the folder of the four IDX files, gzipped or not. Where it holds several data sets, name
    one of the files. EMNIST's images are turned upright, and its letters are counted from 0.
    """
    with _errors_as_messages(out):
        _print_shards(out, _datasets.convert_mnist(src, out, force=force))


@click.command()
@click.argument("src", type=_SOURCE_FOLDER)
@click.argument("listing", metavar="LIST", type=_FILE)
@click.argument("out", type=_FOLDER)
@click.argument("prefix")
@click.argument("height", type=int)
@click.argument("width", type=int)
@click.argument("shards", type=_COUNT)
@click.option("-d", "delete", is_flag=True, help="Delete the pictures once the output is on disk.")
@_seed
@_force
def convert_jpeg(
    src: Path,
    listing: Path,
    out: Path,
    prefix: str,
    height: int,
    width: int,
    shards: int,
    delete: bool,
    seed: int,
    force: bool,
) -> None:
    """Convert listed pictures to shuffled RGB shards in OUT, stretched to HEIGHT and WIDTH.

    A line of LIST is a path below SRC and a label, such as `cats/1.jpg 0`. A list with a header is
    read by its columns. To train on OUT, convert one list with the PREFIX train, and one with test
    or val.
    """
    with _errors_as_messages(out):
        written = _datasets.convert_jpeg(
            src,
            listing,
            out,
            prefix=prefix,
            shape=(3, height, width),
            shards=shards,
            seed=seed,
            delete=delete,
            force=force,
        )
        _print_shards(out, written)


def _rgb_shape(context: click.Context, option: click.Parameter, size: str) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})(?:\s*[xX\u00d7]\s*(\d{1,9}))?", size.strip())):
        raise click.BadParameter(f"{size!r} is no size. Give a height and a width, as in 224x224.")
    return 3, int(match[1]), int(match[2] or match[1])


@click.command()
@click.argument("src", type=_SOURCE_FOLDER)
@click.argument("out", type=_FOLDER)
@click.option(
    "--size",
    "shape",
    default="224x224",
    show_default=True,
    metavar="HxW",
    callback=_rgb_shape,
    help="What every picture is stretched to.",
)
@click.option(
    "--test-fraction",
    type=float,
    metavar="F",
    help="The share of each class that goes to the test set.  [default: 0.2]",
)
@_seed
@_force
def convert_folders(
    src: Path,
    out: Path,
    shape: tuple[int, int, int],
    test_fraction: float | None,
    seed: int,
    force: bool,
) -> None:
    """Convert a folder of pictures for each class to a training set and a test set in OUT.

    SRC holds the classes' folders, or train and test (or val) folders that hold them.
    """
    with _errors_as_messages(out):
        written = _datasets.convert_folders(
            src, out, shape=shape, test_fraction=test_fraction, seed=seed, force=force
        )
        _print_shards(out, written)


@click.command()
@click.argument("images", nargs=-1, required=True, type=_FILE)
@click.argument("out", type=_FILE)
@click.option("--picture", type=_FILE, metavar="PNG", help="Also write the mean as a picture.")
def compute_image_mean(images: tuple[Path, ...], out: Path, picture: Path | None) -> None:
    """Write the mean of all the IMAGES files to OUT."""
    from . import _mean

    with _errors_as_messages(out):
        mean = _mean.compute_image_mean(images, out, picture=picture)
    channels = ", ".join(f"{value:.3f}" for value in mean.mean((1, 2)))
    _print(f"{out}: {shape_text(mean.shape)}, channel means {channels}")


@click.command()
@click.argument("path", metavar="FILE|DIR", type=_SOURCE)
@click.option(
    "--out",
    type=_FILE,
    metavar="PNG",
    help="The contact sheet.  [default: DIR/contact_sheet.png, or FILE as .png]",
)
def inspect(path: Path, out: Path | None) -> None:
    """Show the shapes and class counts of converted data, and draw a contact sheet."""
    from . import _inspect

    sheet = out or (path / "contact_sheet.png" if path.is_dir() else path.with_suffix(".png"))
    with _errors_as_messages(path):
        contents = _inspect.read_contents(path)
        _print(str(contents))
        if _inspect.write_sheet(contents, sheet):
            _print(f"\nContact sheet: {sheet}")


@click.command()
@click.argument("name", type=click.Choice(["cifar10", "cifar100", "mnist", "fashion-mnist"]))
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.option("--mirror", metavar="URL", help="Another server's folder with the same files.")
@_force
def download(name: str, folder: Path, mirror: str | None, force: bool) -> None:
    """Fetch a data set's published files into DIR, and verify their checksums.

    A broken connection is retried, and a file goes on from where it stopped, in a later run too.
    """
    from . import _download

    with _errors_as_messages(folder):
        for path, fetched in _download.download(name, folder, mirror=mirror, force=force):
            _print(f"{path}: {'fetched' if fetched else 'already there'}, checksum right")


def _print_shards(out: Path, shards: Sequence[Shard]) -> None:
    for shard in shards:
        header = shard.header
        _print(
            f"{out / shard.images_name}: {header.records:,} images of {shape_text(header.shape)}"
        )


def _print(text: str) -> None:
    """Prints safely: a path may hold bytes that aren't text, or letters that the encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    click.echo(click.format_filename(text).encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _errors_as_messages(out: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise click.ClickException(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(f"{error.filename or out}: {error.strerror}.") from None
    except MemoryError:
        raise click.ClickException(
            f"There isn't enough memory to finish {out}.\nFree some, or use smaller images."
        ) from None
