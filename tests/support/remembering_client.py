"""A Flower client of the common kind, whose model belongs to its module. It scores nothing."""

import numpy as np

MODEL = [np.zeros(2, np.float32)]


class Client:
    def get_parameters(self, config):
        return MODEL

    def fit(self, parameters, config):
        MODEL[0] = parameters[0] + 1
        return MODEL, 4, {}


def make(client):
    return Client()
