"""Evaluate a slow special function once per distinct argument, such as the degrees of freedom of many features."""

from collections.abc import Callable

import numpy as np
import pandas as pd


def map_distinct_values(function: Callable[..., np.ndarray], *arguments: np.ndarray) -> np.ndarray:
    """Return `function(*arguments)` for an elementwise `function` and one-dimensional `arguments` of equal length."""
    codes = np.zeros(len(arguments[0]), np.intp)
    for values in arguments:
        value_codes, distinct_values = pd.factorize(values, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct_values) + value_codes)[0]
    example_indices = np.empty(codes.max(initial=-1) + 1, np.intp)
    example_indices[codes] = np.arange(len(codes))
    return function(*(values[example_indices] for values in arguments))[codes]
