"""The layers of each network, from its number of classes."""

from .._layers import (
    BatchNorm,
    Branches,
    Chain,
    Conv,
    Dense,
    Dropout,
    GlobalAverage,
    Layer,
    LocalResponseNorm,
    Pool,
    Relu,
    Residual,
    Subsample,
    TracedOnce,
    gaussian,
    he_backward,
    xavier,
)


def cifar10(classes: int) -> Layer:
    weights = gaussian(0.02)
    conv, norm = Conv(64, 5, deviation=weights), BatchNorm(per_activation=True)
    return Chain(
        *(conv, Relu(), Pool("max", 3, 2), norm),
        *(conv, Relu(), Pool("average", 3, 2), norm),
        *(Dense(384, weights), Relu(), Dense(192, weights), Relu(), Dense(classes, weights)),
    )


def lenet(classes: int) -> Layer:
    return Chain(
        *(Conv(20, 5, padding="VALID", deviation=xavier), Pool("max", 2, 2)),
        *(Conv(50, 5, padding="VALID", deviation=xavier), Pool("max", 2, 2)),
        *(Dense(500, xavier), Relu(), Dense(classes, xavier)),
    )


def _conv_norm(channels: int, size: int, stride: int = 1) -> Layer:
    return Chain(Conv(channels, size, stride, bias=False), BatchNorm())


def small_resnet(blocks: int, classes: int) -> Layer:
    """The CIFAR ResNets of He et al. (arXiv 1512.03385), whose shortcuts have no weights."""
    layers = [Chain(_conv_norm(16, 3), Relu())]
    for stage, channels in enumerate((16, 32, 64)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            body = Chain(_conv_norm(channels, 3, stride), Relu(), _conv_norm(channels, 3))
            shortcut = Subsample(channels, stride) if stride > 1 else Chain()
            layers.append(Chain(Residual(body, shortcut), Relu()))
    return Chain(*layers, GlobalAverage(), Dense(classes, gaussian(0.01)))


def _stem() -> Layer:
    return Chain(_conv_norm(64, 7, 2), Relu(), Pool("max", 3, 2, "SAME"))


def _bottleneck(width: int, stride: int, projects: bool) -> Layer:
    body = Chain(
        *(_conv_norm(width, 1), Relu(), _conv_norm(width, 3, stride), Relu()),
        _conv_norm(4 * width, 1),
    )
    return Chain(Residual(body, _conv_norm(4 * width, 1, stride) if projects else Chain()), Relu())


def bottleneck_resnet(depths: tuple[int, ...], classes: int) -> Layer:
    """The ImageNet ResNets of the same paper, with each stride in the 3x3 convolution."""
    layers = [_stem()]
    for stage, blocks in enumerate(depths):
        width = 64 << stage
        layers.append(_bottleneck(width, 2 if stage else 1, True))
        layers += [TracedOnce(_bottleneck(width, 1, False))] * (blocks - 1)
    return Chain(*layers, GlobalAverage(), Dense(classes, gaussian(0.01)))


def alexnet(classes: int) -> Layer:
    """Krizhevsky et al. (2012), without its split of the channels over two GPUs."""
    pool = Pool("max", 3, 2)
    return Chain(
        Chain(Conv(96, 11, 4, "VALID"), Relu(), LocalResponseNorm(), pool),
        Chain(Conv(256, 5), Relu(), LocalResponseNorm(), pool),
        Chain(Conv(384, 3), Relu(), Conv(384, 3), Relu(), Conv(256, 3), Relu(), pool),
        _dense_head(classes),
    )


def vgg(depths: tuple[int, ...], classes: int) -> Layer:
    """Simonyan and Zisserman, arXiv 1409.1556."""
    stages = []
    for channels, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        convolutions = (Conv(channels, 3, deviation=he_backward), Relu()) * depth
        stages.append(Chain(*convolutions, Pool("max", 2, 2)))
    return Chain(*stages, _dense_head(classes))


def _dense_head(classes: int) -> Layer:
    weights = gaussian(0.01)
    return Chain(*(Dense(4096, weights), Relu(), Dropout(0.5)) * 2, Dense(classes, weights))


def densenet(depths: tuple[int, ...], classes: int) -> Layer:
    """Huang et al., arXiv 1608.06993, with bottlenecks and compression."""
    growth = 32

    def activated_first(channels: int, size: int) -> Layer:
        return Chain(BatchNorm(), Relu(), Conv(channels, size, bias=False))

    grow = Branches(Chain(), Chain(activated_first(4 * growth, 1), activated_first(growth, 3)))
    layers, channels = [_stem()], 2 * growth
    for stage, depth in enumerate(depths):
        if stage:
            channels //= 2
            layers.append(Chain(activated_first(channels, 1), Pool("average", 2, 2)))
        layers += [grow] * depth
        channels += growth * depth
    return Chain(*layers, BatchNorm(), Relu(), GlobalAverage(), Dense(classes, gaussian(0.01)))
