"""Write scikit-learn's bundled digits (UCI, E. Alpaydin and C. Kaynak) beside the job."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    images / 16, labels, test_size=0.2, stratify=labels, random_state=0
)
np.savez(Path(__file__).with_name("train.npz"), x=x_train, y=y_train)
np.savez(Path(__file__).with_name("test.npz"), x=x_test, y=y_test)
