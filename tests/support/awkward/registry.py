"""The table of awkward layers, each from 6 features to 6."""

from torch import nn

# For each layer, the things about a job for which it may be refused.
LAYERS = {}
ALWAYS = "always"


def layer(*refusals):
    def register(build):
        LAYERS[build.__name__] = build, set(refusals)
        return build

    return register


class Square(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
