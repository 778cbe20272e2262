"""Tables: delimited text, JSON Lines, Parquet, Arrow and data frames. A schema gives each column's role."""

from patchfold.errors import require

require("pyarrow", "tables")
