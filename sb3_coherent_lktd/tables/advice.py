"""A model's recommended actions and their values for a table's rows, with the table's own names and labels."""

import numpy as np
import pandas as pd
import torch as th

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.lstd import encoding
from sb3_coherent_lktd.tables.files import Sheet, Table, read_table
from sb3_coherent_lktd.tables.model import TableModel, predicted_columns
from sb3_coherent_lktd.tables.schema import Schema

#: A Box action, scaled to [-1, 1], counts as the usual one within this distance.
_SAME = 0.05
#: The number of rows that are evaluated at once
_CHUNK = 8192


def predict_table(model: TableModel, table: Table, level: float) -> pd.DataFrame:
    """Implement the models' ``predict_table``."""
    sheet, advice = read_and_advise(model, table, level)
    return advice.set_axis(sheet.frame.index) if isinstance(table, pd.DataFrame) else advice


def read_and_advise(model: TableModel, table: Table, level: float) -> tuple[Sheet, pd.DataFrame]:
    level, schema = checks.between(0, 1)("level", level), model.schema
    if schema is None or not schema.actions:
        raise ValueError("This model does not know a table's columns. Make it with `from_transitions(read_log(...))`.")
    names = [column.name for column in schema.observations] + (schema.labels if schema.lags else [])
    sheet = read_table(table, names, schema.labels)
    return sheet, advise(model, schema, *schema.encode_rows(*sheet), level)


def advise(model: TableModel, schema: Schema, observations: np.ndarray, is_whole: np.ndarray, level: float) -> pd.DataFrame:
    """Return each row's action, its value with an interval, whether the data supports it, and whether it is the usual action.

    :param is_whole: Whether each row has every cell that the training table always had. If not, it counts as unsupported.
    """
    critic, parts = model._critic(), []
    if (estimate := model._intervals.get(critic)) is None:
        raise ValueError("This model was saved without its intervals. Give it the data again, with `add_transitions`.")
    for batch in np.split(observations, range(_CHUNK, len(observations), _CHUNK)) if len(observations) else ():
        actions = predicted_columns(model, batch)
        stored = th.as_tensor(model.policy.stored_actions(actions))
        q = summary.summarize(estimate.draw(critic, critic.ask(batch, [stored])), level)
        with th.no_grad():
            usual = model._usual_actions(model.policy.ensemble.inputs(encoding.on_device(batch, model.device))).cpu()
        is_usual = ((stored - usual).abs() <= _SAME).all(1).numpy()
        parts.append((actions, q.mean[:, 0], q.lower[:, 0], q.upper[:, 0], estimate.supports(critic, batch), is_usual))
    actions, *columns = map(np.concatenate, zip(*parts, strict=True)) if parts else np.zeros((6, 0), int)
    columns[-2] = columns[-2] & is_whole
    advice = schema.decode_actions(actions)
    for name, column in zip(("value", "lower", "upper", "supported", "as_logged"), columns, strict=True):
        advice[f"{name}_of_action" if name in advice else name] = column
    return advice
