"""Query policies at the rows of a table, so that ``tables.analysis`` can evaluate them."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_coherent_lktd.offline import columns, dataset, queries, sources
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.schema import Schema


def shared_schema(log: Log, policies: list[Any], is_box: bool) -> Schema:
    """Return the table's schema, with every lag that some policy uses, and with the first model's action columns.

    The model's action columns are used because it may know actions that this table lacks.
    """
    known = [schema for schema in map(_schema_of, policies) if schema and schema.actions]
    schema = dataclasses.replace(log.schema, actions=known[0].actions) if known else log.schema
    names = {name for theirs in known for name in theirs.lags}
    lags = {name: max(theirs.lags.get(name, 0) for theirs in known) for name in names}
    return (schema.with_ranges() if is_box else schema).with_lags(lags)


def actions_at_rows(policy: Any, log: Log, shared: Schema, deterministic: bool, max_storage_mb: float) -> np.ndarray:
    """Return a policy's actions, (draws, the table's rows, dimensions), as the shared schema encodes them.

    A model that has its own schema gets its observations encoded by that one.
    """
    own = _schema_of(policy)
    is_box = isinstance((own if own and own.actions else shared).action_space, spaces.Box)
    source = sources.read(log, max_storage_mb, schema=own or shared.with_lags({}), is_box=is_box)
    logged = dataset.read(source, getattr(queries.owner_of(policy), "observation_space", None), None, max_storage_mb)
    assert source.schema is not None
    [draws] = queries.draws(policy, logged, [(log.with_schema(source.schema).observations(), None)], deterministic)
    draws = np.stack([*map(logged.codec.columns, draws)]) if logged.codec else draws
    if source.schema.actions == shared.actions:
        return draws
    return np.stack([shared.encode_actions(source.schema.decode_actions(draw)) for draw in draws])


def encoded_starts(given: Any, shared: Schema, model: Any) -> np.ndarray | None:
    """Encode ``start_observations``. They are rows of a table, or else features as the model takes them."""
    if given is None:
        return None
    if isinstance(given, pd.DataFrame | pd.Series | dict):
        return np.atleast_2d(shared.with_lags({}).by_name(given))
    own = _schema_of(model) or shared
    features = np.atleast_2d(columns.as_arrays("start_observations", given))
    return shared.with_lags({}).by_name(
        own.decode_observations(columns.observations_in("start_observations", features, own.observation_space))
    )


def _schema_of(policy: Any) -> Schema | None:
    return getattr(queries.owner_of(policy), "schema", None)
