"""Reads a Parquet file whole."""

import sys

import pyarrow.parquet as pq

pq.read_table(sys.argv[1])
