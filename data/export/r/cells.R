# Loads the cells that Nichelens exported to this directory. It needs R 4.0 or later, and the package Matrix.
#
#   source("DIRECTORY/load.R")
#   cells <- read_cells("DIRECTORY")
#   Seurat::CreateSeuratObject(cells$counts, meta.data = cells$metadata)
#   SingleCellExperiment::SingleCellExperiment(list(counts = cells$counts), colData = cells$metadata,
#                                              reducedDims = cells$embeddings)
#
# counts, corrected  sparse matrices of genes x cells: the imported values, and resolVI's corrected counts
# metadata, genes    one row per cell, and one per gene; attr(metadata, "colours") has the colours of the groups
# coordinates        cells x axes, in the coordinate system of each cell's section
# embeddings         matrices of cells x dimensions, such as X_umap
# results            the tables of the analyses
#
# Cells that quality control excluded are dropped unless `all_cells` is TRUE. Genes that some cells' panels lack are
# dropped unless `all_genes` is TRUE. Their zeros are then unknown values wherever
# `gene_panels[, cell_panels]` is FALSE.
read_cells <- function(directory = ".", all_cells = FALSE, all_genes = FALSE) {
  has_file <- function(file) file.exists(file.path(directory, file))
  metadata <- read_typed_table(directory, "metadata.csv.gz")
  rownames(metadata) <- metadata[[1]]
  is_retained <- all_cells | metadata$qc_pass
  cells <- list(metadata = metadata[is_retained, ], methods = readLines(file.path(directory, "methods.txt"), encoding = "UTF-8"))
  read_cell_matrix <- function(file) read_matrix(directory, file)[is_retained, , drop = FALSE]

  if (has_file("matrix.mtx.gz")) {
    genes <- read_typed_table(directory, "gene_info.csv")
    is_retained_gene <- all_genes | (if (all_cells) genes$measured_in_all_cells else genes$measured_in_passing_cells)
    if (!all(is_retained_gene)) message(sum(!is_retained_gene), " genes were not measured in all cells, and are dropped.")
    read_layer <- function(file) {
      values <- methods::as(Matrix::readMM(file.path(directory, file)), "CsparseMatrix")
      dimnames(values) <- list(genes$gene, metadata[[1]])
      values[is_retained_gene, is_retained, drop = FALSE]
    }
    cells$genes <- genes[is_retained_gene, ]
    cells$counts <- read_layer("matrix.mtx.gz")
    if (has_file("corrected/matrix.mtx.gz")) cells$corrected <- read_layer("corrected/matrix.mtx.gz")
    if (has_file("gene_panels.csv")) {
      cells$gene_panels <- read_matrix(directory, "gene_panels.csv")[is_retained_gene, , drop = FALSE]
      cells$cell_panels <- read_cell_matrix("cell_panels.csv.gz")[, 1]
    }
  }
  if (has_file("coordinates.csv.gz")) cells$coordinates <- read_cell_matrix("coordinates.csv.gz")
  if (has_file("embeddings.csv.gz")) {
    values <- read_cell_matrix("embeddings.csv.gz")
    names <- sub("_[0-9]+$", "", colnames(values))
    cells$embeddings <- sapply(unique(names), function(name) values[, names == name, drop = FALSE], simplify = FALSE)
  }
  for (file in list.files(file.path(directory, "results"), "\\.csv$")) {
    cells$results[[sub("\\.csv$", "", file)]] <- read_typed_table(directory, paste0("results/", file))
  }
  cells
}
