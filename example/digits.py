"""The handwritten digits that come with scikit-learn (E. Alpaydin and C. Kaynak, via UCI)."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def split() -> list[np.ndarray]:
    """Training images, held-out images, training labels, held-out labels."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    labels = digits.target.astype("float32")
    return train_test_split(images, labels, test_size=0.3, random_state=0, stratify=labels)
