"""Tables whose true gains are known. Each kind has a form in which no policy gains, and one in which about 10% can be gained.

Unless a kind says otherwise there are 60 stores of 80 days, and a day's profit is about 100 ± 20.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import signal, stats

from examples import shop

GAMMA = 0.95
ROLES = {"actions": "action", "rewards": "profit", "observations": ["weather"], "episode": "store", "time": "day"}


@dataclass
class Known:
    table: pd.DataFrame
    #: From some of the table's rows, and a policy's actions at them, to its true gain over what those rows did
    gain: Callable[[pd.DataFrame, np.ndarray], float]
    roles: dict = field(default_factory=lambda: dict(ROLES))


def _known(rng, action, profit, worth, **columns):
    """:param worth: What the action 1 adds to the discounted profit, whatever the state. So the true gain is exact."""
    store, day = np.indices(action.shape)
    columns = {"store": store, "day": day, "weather": rng.normal(size=action.shape).round(2), "action": action} | columns
    columns["profit"] = (profit + 5 * columns["weather"]).round(2)
    table = pd.DataFrame({name: np.ravel(column) for name, column in columns.items()})
    return Known(table, lambda rows, actions: worth * np.mean(actions - rows["action"].to_numpy()))


def _coin(rng, chance, shape):
    return (rng.random(shape) < chance).astype(int)


def _wandering(rng, shape, correlation=0.95):
    """Return noise with a variance of 1 and a given autocorrelation."""
    shocks = rng.normal(size=shape)
    shocks[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], shocks)


def wander(rng, real, shape):
    """A coin sets the action every 25 days, while profit wanders."""
    blocks = (np.arange(shape[1]) + rng.integers(25, size=(shape[0], 1))) // 25
    action = np.take_along_axis(_coin(rng, 0.5, (shape[0], blocks.max() + 1)), blocks, 1)
    return _known(rng, action, 100 + 20 * _wandering(rng, shape) + 20 * real * action, 20 * real)


def paid_later(rng, real, shape):
    """A promotion adds 20 today, and takes a discounted 20 tomorrow. In the real form it takes twice that."""
    action, cost = _coin(rng, 0.5, shape), 20 * (1 + real) / GAMMA
    later = signal.lfilter([20, -cost], [1], action)
    return _known(rng, action, rng.normal(100, 20, shape) + later, 20 - GAMMA * cost)


def big_stores(rng, real, shape):
    """Big stores earn 60 more, and prefer the action, which does nothing. In the real form it costs 20."""
    is_big = np.arange(shape[0])[:, None] % 2
    action = _coin(rng, 0.2 + 0.6 * is_big, shape)
    return _known(rng, action, rng.normal(70, 20, shape) + 60 * is_big - 20 * real * action, -20 * real)


def trend(rng, real, shape):
    """Profit rises with time, while staff drift to the action."""
    progress = np.linspace(0, 1, shape[1])
    action = _coin(rng, 0.1 + 0.8 * progress, shape)
    return _known(rng, action, rng.normal(70, 20, shape) + 60 * progress + 20 * real * action, 20 * real)


def season(rng, real, shape):
    """Weekends earn 40 more, and staff prefer the action then."""
    is_weekend = np.arange(shape[1]) % 7 >= 5
    action = _coin(rng, 0.35 + 0.5 * is_weekend, shape)
    return _known(rng, action, rng.normal(90, 20, shape) + 40 * is_weekend + 20 * real * action, 20 * real)


def filled_in_later(rng, real, shape):
    """The action lowers `sold`, and pays that back. The column is in the table, and is not named as an observation."""
    action = _coin(rng, 0.5, shape)
    sold = rng.normal(20, 4, shape) - 2 * action
    return _known(rng, action, 5 * sold + (10 + 20 * real) * action, 20 * real, sold=sold.round(2))


def long_jobs(rng, real, shape):
    """A short job pays 100 in a day. A long one takes four days, and pays 400, or in the real form 350."""
    action, pay = _coin(rng, 0.5, shape), 400 - 50 * real
    days = 1 + 3 * action
    known = _known(rng, action, rng.normal(100, 20, shape) + (pay - 100) * action, 0, day=days.cumsum(1) - days)

    def rate(long):
        """Return the profit for each day. Discounting counts a later day of a job for a little less."""
        step = GAMMA ** (1 / days[:, :-1].mean())
        time = (1 - step**4) / (1 - step)
        return ((1 - long) * 100 + long * time * pay / 4) / (1 - long + long * time)

    return Known(known.table, lambda rows, actions: rate(actions.mean()) - rate(rows["action"].mean()))


def rare_loss(rng, real, shape):
    """The action earns 7.5 more, and loses 1,500 once in 200. In the real form it earns 27.5 more."""
    action = _coin(rng, 0.5, shape)
    profit = rng.normal(100, 20, shape) + action * (7.5 + 20 * real - 1500 * _coin(rng, 1 / 200, shape))
    return _known(rng, action, profit, 20 * real)


def hunch(rng, real, shape):
    """Staff see good spells coming, which the table does not record, and prefer the action in them."""
    spell = _wandering(rng, shape, 0.8)
    action = _coin(rng, stats.norm.cdf(spell), shape)
    return _known(rng, action, rng.normal(100, 15, shape) + 15 * spell + 20 * real * action, 20 * real)


def wear(rng, real, shape):
    """The action wears a machine, which is observed and mends slowly. It earns what that wear costs, or 20 more."""
    action, level, now = np.zeros(shape, int), np.zeros(shape), rng.normal(5, 3, shape[0])
    for day in range(shape[1]):
        level[:, day], action[:, day] = now, _coin(rng, np.where(now > 5, 0.3, 0.7), shape[0])
        now = 0.9 * now + action[:, day] + rng.normal(size=shape[0])
    earned = 3 * GAMMA / (1 - 0.9 * GAMMA) + 20 * real
    profit = rng.normal(100, 10, shape) + rng.normal(0, 30, (shape[0], 1)) - 3 * level + earned * action
    known = _known(rng, action, profit, 20 * real, wear=level.round(3))
    return Known(known.table, known.gain, ROLES | {"observations": ["weather", "wear"]})


def price(rng, real, shape):
    """The action is a range, and is higher in big stores. In the real form its best value follows the weather."""
    weather, size = rng.normal(size=shape).round(2), rng.normal(size=(shape[0], 1))
    action = (10 + weather + size + rng.normal(size=shape)).round(2)

    def effect(prices, weather):
        return -4 * real * (prices - 11 - weather) ** 2

    table = _known(rng, action, rng.normal(110, 20, shape) + 20 * size + effect(action, weather), 0, weather=weather).table
    return Known(
        table, lambda rows, actions: np.mean(effect(actions, rows["weather"]) - effect(rows["action"], rows["weather"]))
    )


def the_shop(rng, real, shape):
    """The table of examples/shop.py. Its true gain is solved for, on the policy's share of each order at each stock."""
    table = shop.shop_table(*shape, seed=int(rng.integers(2**31))).rename(columns={"order": "action"})
    orders, stocks = sorted(shop.ORDERS), np.arange(21)

    def advantages(rows, actions):
        rewards, moves = np.zeros((21, 4)), np.zeros((21, 4, 21))
        chances = stats.poisson.pmf(demands := np.arange(60), shop.DEMANDS[rows["place"].iloc[0]])
        for stock in stocks:
            for index, order in enumerate(orders):
                offered = min(stock + shop.ORDERS[order], 20)
                sold = np.minimum(demands, offered)
                rewards[stock, index] = chances @ shop.profit(order, offered, sold)
                np.add.at(moves[stock, index], offered - sold, chances)
        visited, chosen, logged = (
            rows["stock"].to_numpy(int),
            *(np.searchsorted(orders, part) for part in (actions, rows["action"])),
        )
        policy = np.zeros((21, 4))
        policy[:, orders.index("none")] = 1e-9  # This decides only at a stock that the log never reached.
        np.add.at(policy, (visited, chosen), 1)
        policy /= policy.sum(1, keepdims=True)
        values = np.linalg.solve(np.eye(21) - GAMMA * np.einsum("sa,sat->st", policy, moves), (policy * rewards).sum(1))
        q = rewards + GAMMA * moves @ values
        return q[visited, chosen] - q[visited, logged]

    def gain(rows, actions):
        places = [(rows["place"] == place).to_numpy() for place in rows["place"].unique()]
        return np.concatenate([advantages(rows[here], actions[here].astype(str)) for here in places]).mean()

    return Known(table, gain, ROLES | {"observations": ["place", "stock"]})


# The next three kinds were made up after the analysis was finished, and nothing was tuned on them.


def catching_up(rng, real, shape):
    """Stores differ, and staff prefer the action after a day that was bad for their store."""
    action, profit = np.zeros(shape, int), rng.normal(0, 20, shape)
    for day in range(shape[1]):
        action[:, day] = _coin(rng, np.where(profit[:, day - 1] < 10 * real, 0.8, 0.2) if day else 0.5, shape[0])
        profit[:, day] += 20 * real * action[:, day]
    return _known(rng, action, profit + rng.normal(100, 30, (shape[0], 1)), 20 * real)


def own_trends(rng, real, shape):
    """Each store grows or shrinks at a rate of its own, and staff use the action more as their store does better."""
    fortune = rng.uniform(-1, 1, (shape[0], 1)) * np.linspace(-1, 1, shape[1])
    action = _coin(rng, 0.5 + 0.4 * fortune, shape)
    return _known(rng, action, rng.normal(100, 20, shape) + 30 * fortune + 20 * real * action, 20 * real)


def borrowed(rng, real, shape):
    """A discount borrows its sales from the second to fourth days after it. Stores differ in size, and the noise is skewed."""
    action, size = _coin(rng, 0.5, shape), rng.lognormal(0, 0.5, (shape[0], 1))
    later = signal.lfilter([20 + 20 * real, 0, *(-20 / 3 / GAMMA ** np.arange(2, 5))], [1], action)
    return _known(rng, action, size * (60 + 30 * rng.lognormal(0, 0.5, shape)) + later, 20 * real)
