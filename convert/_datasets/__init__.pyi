from .cifar import convert_cifar10, convert_cifar100
from .folders import convert_folders
from .listed import convert_jpeg
from .mnist import convert_mnist

__all__ = [
    "convert_cifar10",
    "convert_cifar100",
    "convert_folders",
    "convert_jpeg",
    "convert_mnist",
]
