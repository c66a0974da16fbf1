"""The variational autoencoder (VAE): counts to latent representation z, and z to true expression."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional

from nichelens.models.nn.device import to_tensor
from nichelens.models.resolvi.output import WEIGHT_KEYS
from nichelens.models.resolvi.training_data import TrainingData

N_LATENT = 10
N_ENCODER_HIDDEN, N_DECODER_HIDDEN = 64, 64
MIN_PRIOR_COMPONENTS = 30  # with many labels there are two components per label
UNMEASURED_LOGIT = -60.0  # masks a gene that a section did not measure out of the softmax
MAX_INITIALIZATION_ENTRIES = 4_000_000  # n_cells * n_genes of the sample from which the input mean is estimated
N_SIGMA_POINT_PAIRS = 4


class GaussianMixturePrior(nn.Module):
    """The prior p(z, label): a mixture of diagonal Gaussians, each with a categorical distribution over labels."""

    def __init__(self, n_labels: int) -> None:
        super().__init__()
        n_components = max(MIN_PRIOR_COMPONENTS, 2 * n_labels)
        self.means = nn.Parameter(0.7 * torch.randn(n_components, N_LATENT))
        self.log_stds = nn.Parameter(torch.zeros(n_components, N_LATENT))
        self.logits = nn.Parameter(torch.zeros(n_components))
        self.label_logits = nn.Parameter(torch.zeros(n_components, n_labels))

    def compute_log_density(self, z: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        """Return the (n_cells,) log density, without the constant `-N_LATENT / 2 * log(2 pi)`.

        Parameters
        ----------
        z
            The latent vectors. Shape (n_cells, N_LATENT).
        labels
            The label codes. The label is marginalised out where the code is -1. Shape (n_cells,).
        """
        # Expanding the quadratic form gives two matrix products and no (cells, components, latent) tensor.
        precisions = (-2 * self.log_stds).exp()
        scaled_means = self.means * precisions
        constants = self.logits.log_softmax(0) - (0.5 * self.means * scaled_means + self.log_stds).sum(1)
        log_joint = torch.addmm(torch.addmm(constants, z, scaled_means.T), z.square(), precisions.T, alpha=-0.5)
        if labels is not None:
            label_scores = functional.embedding(labels.clamp(min=0), self.label_logits.log_softmax(1).T)
            log_joint = log_joint + label_scores * (labels >= 0)[:, None]
        # This is `logsumexp`, which is several times slower because the terms of distant components underflow.
        return log_joint[:, 0] - log_joint.log_softmax(1)[:, 0]


class ResolVAE(nn.Module):
    """The encoder, decoder, latent prior and label classifier of resolVI.

    A forward pass is `preprocess_counts`, `encode`, `decode_hidden` and `compute_gene_logits`. The softmax of the
    logits is the true expression. For a wide gene panel, every "gene" of this module is a pool of genes.

    Attributes
    ----------
    batch_effects
        The log-scale effect of each level of the categorical covariates. Shape (n_levels, n_genes).
    classifier_weights
        The linear classifier on z. The last column is the bias. Shape (n_labels, N_LATENT + 1).
    input_mask
        A buffer that is 1 for the genes that the encoder reads and otherwise 0. Shape (n_genes,).
    input_mean
        A buffer with the mean log-normalized expression. Shape (n_genes,).
    target_library_size
        A scalar buffer with the total to which the encoder's input is normalized.
    covariate_mean_and_std
        A buffer that standardizes the continuous covariates. Shape (2, n_continuous).
    batch_contrasts
        A buffer that maps `batch_effects` to batches. Shape (n_batches, n_levels).
    gene_mask_logits
        A buffer that is 0 for a measured gene and otherwise `UNMEASURED_LOGIT`. Shape (n_batches, n_genes).
    dispersion
        A buffer with 1 / theta of the negative binomial likelihood. Zero gives the Poisson likelihood.
        Shape (n_genes,).
    """

    input_mask: torch.Tensor
    input_mean: torch.Tensor
    target_library_size: torch.Tensor
    covariate_mean_and_std: torch.Tensor
    batch_contrasts: torch.Tensor
    gene_mask_logits: torch.Tensor
    dispersion: torch.Tensor

    def __init__(self, n_genes: int, n_batches: int, n_levels: int, n_continuous: int, n_labels: int) -> None:
        super().__init__()
        self.n_continuous, self.n_labels = n_continuous, n_labels
        self.input_layer = nn.Linear(n_genes, N_ENCODER_HIDDEN)
        self.library_size_weights = nn.Parameter(torch.zeros(N_ENCODER_HIDDEN))
        self.encoder = nn.Sequential(
            nn.LayerNorm(N_ENCODER_HIDDEN),
            nn.SiLU(),
            nn.Linear(N_ENCODER_HIDDEN, N_ENCODER_HIDDEN),
            nn.LayerNorm(N_ENCODER_HIDDEN),
            nn.SiLU(),
            nn.Linear(N_ENCODER_HIDDEN, 2 * N_LATENT),
        )
        self.decoder = nn.Sequential(
            nn.Linear(N_LATENT + n_continuous, N_DECODER_HIDDEN), nn.LayerNorm(N_DECODER_HIDDEN), nn.SiLU()
        )
        self.output_layer = nn.Linear(N_DECODER_HIDDEN, n_genes)
        # A batch scales a gene equally in all its cells, so it cannot absorb a state that only some of them have.
        self.batch_effects = nn.Parameter(torch.zeros(n_levels, n_genes))
        self.prior = GaussianMixturePrior(n_labels)
        self.classifier_weights = nn.Parameter(torch.zeros(n_labels, N_LATENT + 1))
        self.input_mask = nn.Buffer(torch.zeros(n_genes))
        self.input_mean = nn.Buffer(torch.zeros(n_genes))
        self.target_library_size = nn.Buffer(torch.zeros(()))
        self.covariate_mean_and_std = nn.Buffer(torch.zeros(2, n_continuous))
        self.batch_contrasts = nn.Buffer(torch.zeros(n_batches, n_levels))
        self.gene_mask_logits = nn.Buffer(torch.zeros(n_batches, n_genes))
        self.dispersion = nn.Buffer(torch.zeros(n_genes))

    # Construction and storage

    @classmethod
    def from_data(cls, data: TrainingData, n_labels: int, rng: np.random.Generator) -> ResolVAE:
        """Create an untrained VAE whose buffers and output bias are initialized from `data`."""
        design, covariates = data.design, data.design.continuous_covariates
        n_batches, n_levels = design.design_matrix.shape
        vae = cls(data.n_genes, n_batches, n_levels, covariates.shape[1], n_labels)

        n_measured_genes = data.n_measured_genes[design.batch_sections]
        is_measured = n_measured_genes > 0
        # Genes that only some sections measured would reveal the section to the encoder. They are masked, unless
        # that leaves less than half of the smallest gene panel.
        is_common = is_measured.all(axis=0)
        has_enough_common_genes = 2 * n_measured_genes[0, is_common].sum() >= n_measured_genes.sum(axis=1).min()
        vae.input_mask[:] = vae.to_tensor(is_common if has_enough_common_genes else 1)
        vae.gene_mask_logits[:] = vae.to_tensor(UNMEASURED_LOGIT * ~is_measured)
        vae.batch_contrasts[:] = vae.to_tensor(design.compute_contrasts())
        vae.target_library_size.fill_(float(np.median(data.library_sizes[data.nonempty_cells])))
        if covariates.size:
            # A covariate that a query lacks is all NaN. `build_query_vae` uses the reference's statistics for it.
            covariates = np.where(np.isnan(covariates).all(axis=0), 0, covariates)
            std = np.nanstd(covariates, axis=0)
            vae.covariate_mean_and_std[:] = vae.to_tensor([np.nanmean(covariates, axis=0), std + (std == 0)])

        sampled_indices = rng.permutation(data.nonempty_cells)[: MAX_INITIALIZATION_ENTRIES // data.n_genes]
        inputs, _ = vae.preprocess_counts(data.cleaned_counts[sampled_indices], design.batch_indices[sampled_indices])
        vae.input_mean[:] = inputs.mean(0)
        ambient_profiles = data.background_profiles[data.section_codes[sampled_indices], 0]
        mean_profile = ambient_profiles.sum(axis=0) + 1e-3 / data.n_genes
        with torch.no_grad():
            vae.output_layer.weight *= 0.3
            vae.output_layer.bias[:] = vae.to_tensor(np.log(mean_profile / mean_profile.mean()))
        return vae

    @classmethod
    def from_state_dict(cls, state: Mapping[str, torch.Tensor]) -> ResolVAE:
        """Create a VAE with the shapes and values of `state`."""
        n_batches, n_levels = state["batch_contrasts"].shape
        n_continuous, n_labels = state["covariate_mean_and_std"].shape[1], len(state["classifier_weights"])
        with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's random state
            vae = cls(len(state["dispersion"]), n_batches, n_levels, n_continuous, n_labels)
        vae.load_state_dict(state)
        return vae

    def to_stored_weights(self) -> dict[str, np.ndarray]:
        """Return the state_dict as arrays under their stored keys."""
        return {WEIGHT_KEYS[name]: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def to_tensor(self, values: object) -> torch.Tensor:
        """Convert `values` to a float32 tensor on this module's device."""
        return to_tensor(values, np.float32, self.dispersion.device)

    def _to_indices(self, indices: torch.Tensor | np.ndarray) -> torch.Tensor:
        return indices if isinstance(indices, torch.Tensor) else to_tensor(indices, np.int64, self.dispersion.device)

    # Encoder

    @torch.no_grad()
    def preprocess_counts(
        self, counts: sparse.csr_array, batch_indices: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Convert (n_cells, n_genes) cleaned counts to the two inputs of `encode`.

        Returns
        -------
        inputs
            The counts, divided by the batch effect, normalized, log1p-transformed and centred.
            Shape (n_cells, n_genes).
        log_size_factors
            The log of the library size relative to `target_library_size`. Shape (n_cells, 1).
        """
        batch_scales = (-self.batch_contrasts @ self.batch_effects).exp() * self.input_mask
        inputs = self.to_tensor(counts.toarray()).mul_(batch_scales[self._to_indices(batch_indices)])
        size_factors = inputs.sum(1, keepdim=True).clamp(min=1) / self.target_library_size
        return inputs.div_(size_factors).add_(1).log_().sub_(self.input_mean), size_factors.log()

    def encode(self, inputs: torch.Tensor, log_size_factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean and log standard deviation of q(z | x), both (n_cells, N_LATENT)."""
        hidden = torch.addcmul(self.input_layer(inputs), log_size_factors, self.library_size_weights)
        qz_mean, qz_log_std = self.encoder(hidden).chunk(2, 1)
        return qz_mean, qz_log_std - 1  # the offset starts training with a narrow posterior

    # Decoder

    def standardize_covariates(self, covariates: np.ndarray) -> torch.Tensor:
        """Standardize (n_cells, n_continuous) covariates. Missing values become 0."""
        mean, std = self.covariate_mean_and_std
        return ((self.to_tensor(covariates) - mean) / std).nan_to_num()

    def decode_hidden(self, z: torch.Tensor, covariates: torch.Tensor) -> torch.Tensor:
        """Map `z` (n_cells, N_LATENT) and standardized `covariates` to the (n_cells, N_DECODER_HIDDEN) hidden layer."""
        return self.decoder(torch.cat([z, covariates], 1) if self.n_continuous else z)

    def decode_mean_hidden(self, z_samples: list[torch.Tensor], covariates: torch.Tensor) -> torch.Tensor:
        """Return the mean of `decode_hidden` over `z_samples`."""
        return reduce(torch.Tensor.add_, (self.decode_hidden(z, covariates) for z in z_samples)).div_(len(z_samples))

    def compute_batch_biases(self) -> torch.Tensor:
        """Return the (n_batches, n_genes) bias of the output layer, including batch effects and the gene mask."""
        return torch.addmm(self.gene_mask_logits, self.batch_contrasts, self.batch_effects) + self.output_layer.bias

    def compute_gene_logits(self, hidden: torch.Tensor, batch_indices: torch.Tensor | np.ndarray) -> torch.Tensor:
        """Map the (n_cells, N_DECODER_HIDDEN) hidden layer to the (n_cells, n_genes) logits of true expression."""
        # Unlike `index_select`, an embedding sums its gradient in a fixed order on a GPU.
        biases = functional.embedding(self._to_indices(batch_indices), self.compute_batch_biases())
        return torch.addmm(biases, hidden, self.output_layer.weight.T)

    # Classifier

    def compute_label_logits(self, z: torch.Tensor) -> torch.Tensor:
        """Map (n_cells, N_LATENT) latent vectors to (n_cells, n_labels) logits."""
        return torch.addmm(self.classifier_weights[:, -1], z, self.classifier_weights[:, :-1].T)


def to_state_dict(stored_weights: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """Invert `ResolVAE.to_stored_weights`."""
    return {name: torch.tensor(stored_weights[key]) for name, key in WEIGHT_KEYS.items()}


def compute_sigma_points(qz_mean: torch.Tensor, qz_log_std: torch.Tensor) -> list[torch.Tensor]:
    """Return deterministic (n_cells, N_LATENT) samples that have exactly the posterior's mean and variances.

    Averages over them approximate posterior expectations without Monte Carlo noise.
    """
    hadamard_rows = torch.tensor(
        [[(-1.0) ** (row & dim).bit_count() for dim in range(N_LATENT)] for row in range(N_SIGMA_POINT_PAIRS)]
    )
    qz_std = qz_log_std.exp()
    return [qz_mean + qz_std * signs for signs in torch.cat([hadamard_rows, -hadamard_rows]).to(qz_mean.device)]
