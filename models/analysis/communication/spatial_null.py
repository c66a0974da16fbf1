"""The null distribution of the dot product of two independent, spatially autocorrelated variables.

For independent x and y, the variance of sum(x * y) is the sum, over all pairs of cells, of the product of their
autocovariances (Clifford, Richardson and Hémon 1989). Cells are binned on a grid, and pairs are grouped by the lag
vector between their bins, so anisotropic patterns such as layers and gradients are covered. All lags are computed
at once by FFT.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.models.analysis.spatial.row_blocks import dot_columns, iter_row_blocks

CELLS_PER_BIN = 3
MAX_BINS = {2: 65_536, 3: 32_768}  # by the number of axes
MAX_FFT_ENTRIES = 500_000  # of the padded grids that are transformed at a time


@dataclass(frozen=True)
class SpatialMoments:
    """The statistics of several centred variables on which the null distribution depends.

    Attributes
    ----------
    stratum_squares, stratum_cubes
        Power sums (n_variables, n_strata), scaled so that the dot product of two rows is the second or third moment
        under permutation within strata.
    autocovariance
        Shape (n_variables, n_lags), scaled so that the dot product of two rows is a sum over all pairs of cells.
    """

    stratum_squares: np.ndarray
    stratum_cubes: np.ndarray
    autocovariance: np.ndarray


class LagGrid:
    """A regular grid over the cells of one coordinate system, on which autocovariances are computed.

    Parameters
    ----------
    positions
        The coordinates of the cells. Shape (n_cells, n_axes).
    strata
        An indicator matrix (n_strata, n_cells) that groups the cells with equal variance.

    Attributes
    ----------
    bins
        The grid coordinates of each cell. Shape (n_cells, n_axes).
    """

    def __init__(self, positions: np.ndarray, strata: sparse.csr_array) -> None:
        from scipy.fft import next_fast_len

        n_cells = len(positions)
        self._strata, self._stratum_scale = strata.T.toarray(), 1 / np.sqrt(strata.sum(axis=1))
        self.bins = _bin_positions(positions)
        self.shape = tuple(self.bins.max(axis=0) + 1)
        self._fft_shape = tuple(next_fast_len(2 * length - 1, real=True) for length in self.shape)
        indices = np.ravel_multi_index(tuple(self.bins.T), self.shape), np.arange(n_cells)
        self._bin_indicator = sparse.csc_array((np.ones(n_cells, np.float32), indices), (np.prod(self.shape), n_cells))
        pair_counts = np.rint(self._sum_lagged_products(np.ones((n_cells, 1)))[0])
        # Lags with a negative last component are omitted by symmetry, so those with a positive one count twice.
        multiplicity = np.where(np.arange(len(pair_counts)) % self.shape[-1] > 0, 2, 1)
        lag_weights = np.where(pair_counts > 0, multiplicity / np.maximum(pair_counts, 1), 0)
        self._lag_scale = np.sqrt(lag_weights).astype(np.float32)

    def compute_moments(self, values: np.ndarray) -> SpatialMoments:
        """Return the moments of the centred `values` (n_cells, n_variables)."""
        squares, cubes = np.zeros((2, values.shape[1], self._strata.shape[1]))
        for rows in iter_row_blocks(*values.shape):
            powers = values[rows] * values[rows]
            squares += powers.T @ self._strata[rows]
            powers *= values[rows]
            cubes += powers.T @ self._strata[rows]
        autocovariance = self._sum_lagged_products(values)
        autocovariance *= self._lag_scale
        return SpatialMoments(squares * self._stratum_scale, cubes * self._stratum_scale, autocovariance)

    def _sum_lagged_products(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of products (n_variables, n_lags) over all pairs of distinct cells at each lag."""
        from scipy.fft import fft, ifft, irfft, rfft

        bin_sums, width = self._bin_indicator @ values, self.shape[-1]
        products = np.empty((values.shape[1], np.prod(self._fft_shape[:-1]) * width), bin_sums.dtype)
        chunk_size = MAX_FFT_ENTRIES // np.prod(self._fft_shape) + 1
        for start in range(0, len(products), chunk_size):
            grids = bin_sums[:, start : start + chunk_size].T.reshape(-1, *self.shape)
            # One axis is padded at a time, so that rows of zeros are not transformed.
            spectra = rfft(grids, self._fft_shape[-1])
            for axis, length in enumerate(self._fft_shape[:-1], 1):
                spectra = fft(spectra, length, axis, overwrite_x=True)
            spectra *= spectra.conj()
            for axis in range(1, len(self.shape)):
                spectra = ifft(spectra, axis=axis, overwrite_x=True)
            products[start : start + chunk_size] = irfft(spectra, self._fft_shape[-1])[..., :width].reshape(
                len(grids), -1
            )
        products[:, 0] -= dot_columns(values, values)
        return products


def _bin_positions(positions: np.ndarray) -> np.ndarray:
    """Return grid coordinates in cubic bins. Outliers are clipped to the outer bins, to keep the grid fine."""
    lower, upper = np.quantile(positions, [0.001, 0.999], axis=0)
    extents = np.maximum(upper - lower, 1e-9)
    max_bins = min(len(positions) / CELLS_PER_BIN, MAX_BINS[positions.shape[1]])
    bin_width = extents.max()
    while np.ceil(extents / (0.95 * bin_width)).prod() <= max_bins:
        bin_width *= 0.95
    return np.clip((positions - lower) // bin_width, 0, np.ceil(extents / bin_width) - 1).astype(np.intp)


def compute_null_moments(
    x_moments: SpatialMoments,
    x_indices: np.ndarray,
    y_moments: SpatialMoments,
    y_indices: np.ndarray,
    within_cell_correlation: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the null variance and third moment of the dot product of variables `x_indices[i]` and `y_indices[i]`.

    `within_cell_correlation[i]` is the correlation of the two genes within cells. It increases the variance, because
    an edge and its reverse then contribute similar products.
    """
    permutation_variance = np.vecdot(x_moments.stratum_squares[x_indices], y_moments.stratum_squares[y_indices])
    spatial_variance = np.array(
        [x_moments.autocovariance[x] @ y_moments.autocovariance[y] for x, y in zip(x_indices, y_indices, strict=True)]
    )
    variance = permutation_variance * (1 + within_cell_correlation**2) + np.maximum(spatial_variance, 0)
    # The third moment is rescaled to the effective number of independent cells that this variance implies.
    third_moment = np.vecdot(x_moments.stratum_cubes[x_indices], y_moments.stratum_cubes[y_indices])
    return variance, third_moment * (variance / np.maximum(permutation_variance, 1e-30)) ** 2


def compute_p_values(correlation: np.ndarray, variance: np.ndarray, skewness: np.ndarray) -> np.ndarray:
    """Return one-sided p-values of `correlation`, given its null `variance` and `skewness`.

    The larger of two approximations is used. Student's t on the effective sample size (Dutilleul 1993) suits broad
    patterns. A gamma distribution suits rarely detected genes, whose null distribution is skewed.
    """
    from scipy.special import gammaincc, stdtr

    degrees_of_freedom = np.maximum(1 / variance - 1, 1)
    t_statistic = correlation * np.sqrt(degrees_of_freedom / np.maximum(1 - correlation**2, 1e-12))
    gamma_shape = 4 / np.maximum(skewness, 1e-3) ** 2
    gamma_statistic = np.maximum(gamma_shape + correlation / np.sqrt(variance) * np.sqrt(gamma_shape), 0)
    return np.maximum(stdtr(degrees_of_freedom, -t_statistic), gammaincc(gamma_shape, gamma_statistic))
