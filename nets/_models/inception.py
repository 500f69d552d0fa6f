"""Inception-v4 (Szegedy et al., arXiv 1602.07261), without an auxiliary head."""

from .._layers import (
    BatchNorm,
    Branches,
    Chain,
    Conv,
    Dense,
    Dropout,
    GlobalAverage,
    Layer,
    Padding,
    Pool,
    Relu,
    TracedOnce,
    gaussian,
)

_MAX_POOL = Pool("max", 3, 2)


def inception_v4(classes: int) -> Layer:
    return Chain(
        *_stem(),
        *[TracedOnce(_block_a())] * 4,
        Branches(
            _strided_conv(384), Chain(_conv(192), _conv(224, 3), _strided_conv(256)), _MAX_POOL
        ),
        *[TracedOnce(_block_b())] * 7,
        Branches(
            Chain(_conv(192), _strided_conv(192)),
            Chain(_conv(256), _row_conv(256, 7), _column_conv(320, 7), _strided_conv(320)),
            _MAX_POOL,
        ),
        *[TracedOnce(_block_c())] * 3,
        *(GlobalAverage(), Dropout(0.2), Dense(classes, gaussian(0.01))),
    )


def _stem() -> list[Layer]:
    unpadded = _conv(96, 3, padding="VALID")
    return [
        Chain(_strided_conv(32), _conv(32, 3, padding="VALID"), _conv(64, 3)),
        Branches(_MAX_POOL, _strided_conv(96)),
        Branches(
            Chain(_conv(64), unpadded),
            Chain(_conv(64), _row_conv(64, 7), _column_conv(64, 7), unpadded),
        ),
        Branches(_strided_conv(192), _MAX_POOL),
    ]


def _block_a() -> Layer:
    return Branches(
        _conv(96),
        Chain(_conv(64), _conv(96, 3)),
        Chain(_conv(64), _conv(96, 3), _conv(96, 3)),
        _pooled(96),
    )


def _block_b() -> Layer:
    return Branches(
        _conv(384),
        Chain(_conv(192), _row_conv(224, 7), _column_conv(256, 7)),
        Chain(
            _conv(192),
            _column_conv(192, 7),
            _row_conv(224, 7),
            _column_conv(224, 7),
            _row_conv(256, 7),
        ),
        _pooled(128),
    )


def _block_c() -> Layer:
    row_and_column = Branches(_row_conv(256, 3), _column_conv(256, 3))
    return Branches(
        _conv(256),
        Chain(_conv(384), row_and_column),
        Chain(_conv(384), _column_conv(448, 3), _row_conv(512, 3), row_and_column),
        _pooled(256),
    )


def _conv(
    channels: int, size: int | tuple[int, int] = 1, stride: int = 1, padding: Padding = "SAME"
) -> Layer:
    return Chain(Conv(channels, size, stride, padding, bias=False), BatchNorm(), Relu())


def _strided_conv(channels: int) -> Layer:
    return _conv(channels, 3, 2, "VALID")


def _row_conv(channels: int, length: int) -> Layer:
    return _conv(channels, (1, length))


def _column_conv(channels: int, length: int) -> Layer:
    return _conv(channels, (length, 1))


def _pooled(channels: int) -> Layer:
    return Chain(Pool("average", 3, 1, "SAME"), _conv(channels))
