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

_SHRINK = Pool("max", 3, 2)


def inception_v4(classes: int) -> Layer:
    return Chain(
        *_stem(),
        *[TracedOnce(_block_a())] * 4,
        Branches(_halve(384), Chain(_conv(192), _conv(224, 3), _halve(256)), _SHRINK),
        *[TracedOnce(_block_b())] * 7,
        Branches(
            Chain(_conv(192), _halve(192)),
            Chain(_conv(256), _across(256, 7), _down(320, 7), _halve(320)),
            _SHRINK,
        ),
        *[TracedOnce(_block_c())] * 3,
        *(GlobalAverage(), Dropout(0.2), Dense(classes, gaussian(0.01))),
    )


def _stem() -> list[Layer]:
    trim = _conv(96, 3, padding="VALID")
    return [
        Chain(_halve(32), _conv(32, 3, padding="VALID"), _conv(64, 3)),
        Branches(_SHRINK, _halve(96)),
        Branches(Chain(_conv(64), trim), Chain(_conv(64), _across(64, 7), _down(64, 7), trim)),
        Branches(_halve(192), _SHRINK),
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
        Chain(_conv(192), _across(224, 7), _down(256, 7)),
        Chain(_conv(192), _down(192, 7), _across(224, 7), _down(224, 7), _across(256, 7)),
        _pooled(128),
    )


def _block_c() -> Layer:
    both_ways = Branches(_across(256, 3), _down(256, 3))
    return Branches(
        _conv(256),
        Chain(_conv(384), both_ways),
        Chain(_conv(384), _down(448, 3), _across(512, 3), both_ways),
        _pooled(256),
    )


def _conv(
    channels: int, size: int | tuple[int, int] = 1, stride: int = 1, padding: Padding = "SAME"
) -> Layer:
    return Chain(Conv(channels, size, stride, padding, bias=False), BatchNorm(), Relu())


def _halve(channels: int) -> Layer:
    return _conv(channels, 3, 2, "VALID")


def _across(channels: int, length: int) -> Layer:
    return _conv(channels, (1, length))


def _down(channels: int, length: int) -> Layer:
    return _conv(channels, (length, 1))


def _pooled(channels: int) -> Layer:
    return Chain(Pool("average", 3, 1, "SAME"), _conv(channels))
