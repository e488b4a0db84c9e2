"""Writes NAME.csv for each name: two weeks of one simulated turbine, with simulated icing."""

import sys

import polars as pl

from bladenet.data.simulator import simulate_farm

DAYS = 14

names = sys.argv[1:] or sys.exit(f"usage: python {sys.argv[0]} NAME...")
for name, record in zip(names, simulate_farm(len(names), DAYS, seed=0), strict=True):
    rows = pl.DataFrame(record.values, schema=list(record.channels), orient="row")
    time = pl.from_epoch(pl.Series("time", record.seconds.astype(int)))
    rows = rows.insert_column(0, time).with_columns(icing=record.labels)
    rows.write_csv(f"{name}.csv", datetime_format="%Y-%m-%d %H:%M", float_precision=2)
