"""Write shop.csv: 80 days of orders in each of 60 stores.

A store's rule is a small order below a stock of 8, and on three days in ten someone orders otherwise. Each order has a
fixed cost, so fewer and larger ones would pay.
"""

import numpy as np
import pandas as pd

ORDERS = {"none": 0, "small": 4, "medium": 8, "large": 12}
DEMANDS = {"town": 5, "village": 3}


def profit(order: str, offered: int, sold: int) -> int:
    return 80 * sold - 100 * (order != "none") - 20 * ORDERS[order] - 5 * (offered - sold)


def shop_table(stores: int = 60, days: int = 80, seed: int = 0) -> pd.DataFrame:
    rng, rows = np.random.default_rng(seed), []
    for store in range(stores):
        place, stock = [*DEMANDS][store % 2], rng.integers(10)
        for day in pd.date_range("2025-01-01", periods=days):
            order = rng.choice([*ORDERS]) if rng.random() < 0.3 else "small" if stock < 8 else "none"
            offered = min(stock + ORDERS[order], 20)
            sold = min(rng.poisson(DEMANDS[place]), offered)
            rows.append((f"S{store + 1}", day, place, stock, order, profit(order, offered, sold)))
            stock = offered - sold
    return pd.DataFrame(rows, columns=["store", "day", "place", "stock", "order", "profit"])


if __name__ == "__main__":
    shop_table().to_csv("shop.csv", index=False)
