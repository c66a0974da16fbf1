# Reads a CSV file of this export with the types and factor levels that columns.csv lists. read.csv would turn the
# name "NA" into a missing value, and the id "007" into a number.
read_typed_table <- function(directory, file) {
  schema <- read_fields(file.path(directory, "columns.csv"), rep(list(""), 5))
  schema <- schema[schema$file == file, ]
  types <- schema$type[!duplicated(schema$column)]
  prototypes <- list(text = "", category = "", integer = 0, number = 0, logical = NA)
  table <- read_fields(file.path(directory, file), unname(prototypes[types]))
  for (index in which(types == "category")) {
    levels <- schema[schema$column == names(table)[index] & nzchar(schema$level), ]
    table[[index]] <- factor(table[[index]], levels = levels$level, exclude = NULL)
    if (any(nzchar(levels$colour))) attr(table, "colours")[[names(table)[index]]] <- setNames(levels$colour, levels$level)
  }
  for (index in which(types == "text")) table[[index]][!nzchar(table[[index]])] <- NA
  for (index in which(types == "integer")) {
    if (all(abs(table[[index]]) <= .Machine$integer.max, na.rm = TRUE)) table[[index]] <- as.integer(table[[index]])
  }
  table
}

read_fields <- function(path, prototypes) {
  connection <- gzfile(path, "rt")
  on.exit(close(connection))
  read_rows <- function(what, ...) {
    fields <- scan(connection, what, sep = ",", quote = "\"", na.strings = character(), blank.lines.skip = FALSE,
                   encoding = "UTF-8", quiet = TRUE, ...)
    # An apostrophe was put before text such as "+/+", which a spreadsheet would evaluate as a formula.
    lapply(fields, function(values) {
      if (is.character(values)) sub("^'('*([ \t\r\n]*[=+@-]|[\t\r]))", "\\1", values, perl = TRUE) else values
    })
  }
  header <- unlist(read_rows(rep(list(""), length(prototypes)), nmax = 1))
  list2DF(setNames(read_rows(prototypes), header))
}

# Returns the columns of a table after the first as a matrix, whose row names are the first.
read_matrix <- function(directory, file) {
  table <- read_typed_table(directory, file)
  matrix(unlist(table[-1], use.names = FALSE), nrow(table), dimnames = list(table[[1]], names(table)[-1]))
}
