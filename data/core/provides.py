"""The declaration of what a task's results add to a dataset."""

import msgspec


class Provides(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a result adds to its dataset while it is current, besides the columns of its cell table.

    A task declares it, and it is stored with each result, so that a dataset opens without the task's code.

    Attributes
    ----------
    is_model
        The result is a trained model. Only editors may start one, links name it, and it stays current after a change
        of role or an edit of labels.
    is_baseline
        Pages and the export rely on the result with default options, so it becomes current on first use if none is.
    is_download
        The result is a file for download and is not part of the dataset.
    layer_prefix
        The output is a `LayersOutput`, which supplies the corrected and generated layers. They are exported as
        `<layer_prefix>_corrected`, `<layer_prefix>_residual` and `<layer_prefix>_generated`.
    has_layout
        The output is a `LayoutOutput`, which supplies the predicted layout.
    has_imputed_genes
        The output is an `ImputedGenesOutput`, which supplies predictions of genes that the dataset did not measure.
    embeddings
        For each exported `obsm` key, the stored key of an array that has one row per cell.
    label_column
        A column of the cell table that serves as the cell types of a dataset that has none.
    """

    is_model: bool = msgspec.field(default=False, name="is_model")
    is_baseline: bool = msgspec.field(default=False, name="is_baseline")
    is_download: bool = msgspec.field(default=False, name="is_download")
    layer_prefix: str | None = msgspec.field(default=None, name="layer_prefix")
    has_layout: bool = msgspec.field(default=False, name="has_layout")
    has_imputed_genes: bool = msgspec.field(default=False, name="has_imputed_genes")
    embeddings: dict[str, str] = msgspec.field(default_factory=dict, name="embeddings")
    label_column: str | None = msgspec.field(default=None, name="label_column")

    @property
    def follows_gene_names(self) -> bool:
        """Whether a result that read expression is computed again when symbols are added to the genes."""
        return not (self.is_model or self.embeddings)
