"""Small synthetic custom logs, as data frames that tests can modify."""

import numpy as np
import pandas as pd

from unirank.data.blocks import get_column, read_block

BASE_CONFIG = {"user": "user", "item": "item", "time": "time", "labels": {"click": "clicked"}}


def generate_events(rows=400, users=20, items=15, seed=0):
    """Return random events over 20 days, in time order, with the columns of `BASE_CONFIG` and two fields."""
    rng = np.random.default_rng(seed)
    minutes = np.sort(rng.choice(20 * 24 * 60, rows, replace=rows > 20_000))
    return pd.DataFrame(
        {
            "user": rng.integers(users, size=rows),
            "item": rng.integers(items, size=rows),
            "time": pd.Timestamp("2022-04-01") + pd.to_timedelta(minutes, "min"),
            "clicked": rng.integers(2, size=rows),
            "device": rng.choice(["ios", "Web"], rows),
            "price": rng.integers(1, 9000, rows) / 100,
        }
    )


def read_event_column(dataset, name):
    """Return the event column `name` of the first block of `dataset`."""
    return get_column(read_block(dataset.directory, 0, dataset.manifest.schema, all_columns=True).events, name)


def generate_purchases(rows=3000):
    """Return events with skewed item popularity, and one item that first appears after row 2000."""
    events = generate_events(rows, users=40)
    events["item"] = np.random.default_rng(1).choice(6, rows, p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.1])
    events.loc[events.index >= 2000, "item"] += 10 * (events.item[events.index >= 2000] == 5)  # 5 becomes 15
    return events.assign(kind=[f"k{item}" for item in events.item])
