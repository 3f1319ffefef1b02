from torch import nn


def build():
    # The columns differ in scale by five orders of magnitude, which the first layer evens out.
    return nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
