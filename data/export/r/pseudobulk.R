# Loads the pseudobulk counts that Nichelens exported to this directory. It needs only base R 4.0 or later.
#
#   source("DIRECTORY/load.R")
#   pseudobulk <- read_pseudobulk("DIRECTORY")
#
# counts, design              genes x replicates, and one row per replicate with its condition and covariates
# group_counts, group_design  the same for each cell type, or other group, in each replicate
#
# The first level of `condition` is the reference. A count is NA where the gene was not measured. To test one cell type:
#
#   samples <- subset(pseudobulk$group_design, group == "T cells" & has_enough_cells)
#   counts <- na.omit(pseudobulk$group_counts[, samples$sample])
#   model <- model.matrix(~ condition, samples)  # add any covariates, and `replicate` if the design is paired
#   data <- edgeR::estimateDisp(edgeR::calcNormFactors(edgeR::DGEList(counts)), model)
#   edgeR::topTags(edgeR::glmQLFTest(edgeR::glmQLFit(data, model), coef = 2))
read_pseudobulk <- function(directory = ".") {
  read_design <- function(file) {
    design <- read_typed_table(directory, file)
    rownames(design) <- design$sample
    design
  }
  pseudobulk <- list(
    counts = read_matrix(directory, "counts.csv"),
    design = read_design("design.csv"),
    genes = read_typed_table(directory, "gene_info.csv"),
    methods = readLines(file.path(directory, "methods.txt"), encoding = "UTF-8")
  )
  if (file.exists(file.path(directory, "group_counts.csv"))) {
    pseudobulk$group_counts <- read_matrix(directory, "group_counts.csv")
    pseudobulk$group_design <- read_design("group_design.csv")
  }
  pseudobulk
}
