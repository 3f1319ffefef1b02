"""An ordinary Flower client around scikit-learn, which knows nothing of fedq."""

import zlib

import numpy as np
from flwr.client import NumPyClient
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split


class DigitsClient(NumPyClient):
    def __init__(self, x, y):
        self.x, self.x_test, self.y, self.y_test = train_test_split(x, y, random_state=0)
        self.model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.05, random_state=0)
        self.model.classes_ = np.arange(10)

    def get_parameters(self, config):
        return [np.zeros((10, 64)), np.zeros(10)]

    def fit(self, parameters, config):
        self.model.coef_, self.model.intercept_ = parameters
        self.model.partial_fit(self.x, self.y)
        metrics = {"accuracy": self.model.score(self.x, self.y)}
        return [self.model.coef_, self.model.intercept_], len(self.y), metrics

    def evaluate(self, parameters, config):
        self.model.coef_, self.model.intercept_ = parameters
        loss = log_loss(self.y_test, self.model.predict_proba(self.x_test), labels=range(10))
        return loss, len(self.y_test), {"accuracy": self.model.score(self.x_test, self.y_test)}


def make(client_id):
    """A real client would open its own files here. This one draws some digits by its name."""
    x, y = load_digits(return_X_y=True)
    draw = np.random.default_rng(zlib.crc32(client_id.encode()))
    rows = draw.permutation(len(y))[: draw.integers(300, 600)]
    return DigitsClient(x[rows] / 16, y[rows])
