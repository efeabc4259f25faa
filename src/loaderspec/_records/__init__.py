"""The records of CSV, JSON, Parquet and plain lines, read in turn. It imports no torch, so workers start at once."""

from loaderspec._records.arrow import PARQUET_SUFFIXES, decoding, is_list, is_number, is_text, open_parquet
from loaderspec._records.cell_types import as_parquet, rows_by_file
from loaderspec._records.csv_parser import NUMBER
from loaderspec._records.delimited import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PLAIN_UTF8,
    ColumnKey,
    TextOptions,
    match_column,
)
from loaderspec._records.json_records import BLOCK_ROWS
from loaderspec._records.parts import END_OF_A_WORD, Part, deal, naming_true_lines
from loaderspec._records.records import TABLE_SUFFIXES, Record, RecordReader, Records, has_surrogate
from loaderspec._records.times import TIME_UNITS, ticks_of, times_in, unit_of
from loaderspec._records.writing import Write, check_writable, table_writer, to_strict_json
