"""Put a policy that was learned by regression into an agent, so that ``predict``, ``save`` and ``to_plain`` all give it."""

import dataclasses

import numpy as np

from sb3_coherent_lktd.tables.analysis import estimate
from sb3_coherent_lktd.tables.analysis.crossfit import Analysis
from sb3_coherent_lktd.tables.analysis.effects import Adjustments, Effects
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.model import TableModel

#: The updates of the copy that learns the actions
UPDATES = 500


def adjusted_log(analysis: Analysis) -> Log:
    """Return the log for an agent's critic, which knows nothing of episodes' effects, of trends or of steps' lengths.

    The rewards are those of an average episode at an average time, and make up for the discount of a longer or shorter step.
    """
    log, equation = analysis.specification.log, analysis.specification.equation
    decisions, found = equation.decisions, equation.adjustments
    fit = estimate.fit_policy(equation, analysis.rule(decisions.next_states)[None])
    # The effect of a word is part of a state's value, so it stays.
    wordless = dataclasses.replace(decisions, words=decisions.words[:, :0])
    effects = fit.raw_residuals - Effects(wordless, Adjustments(found.by_episode, found.knots, found.seasons)).remove(
        fit.raw_residuals
    )
    next_values = equation.level + fit.next_values / np.where(decisions.discounts > 0, decisions.discounts, 1)
    timing = (decisions.discounts - decisions.gamma * ~log.terminations) * next_values
    return dataclasses.replace(log, rewards=decisions.rewards - (effects - effects.mean()) + timing)


def imitate(model: TableModel, copy: TableModel, actions: np.ndarray) -> None:
    """Make a model take some actions at its log's rows. Its critic, and its model of the log's behaviour, stay as they are.

    An agent can clone the behaviour in its buffer. So a copy is shown these actions as if they had been logged, and the
    weights that change when it adopts that clone are those that act.

    :param copy: A new model of the same log.
    """
    copy.policy.load_state_dict(model.policy.state_dict())
    copy.replay_buffer.actions[: len(actions), 0] = copy.policy.stored_actions(actions)
    copy.learn_offline(UPDATES)
    before = {name: tensor.clone() for name, tensor in copy.policy.state_dict().items()}
    copy._clone_behaviour()
    acting = {name: tensor for name, tensor in copy.policy.state_dict().items() if not tensor.equal(before[name])}
    model.policy.load_state_dict(model.policy.state_dict() | acting)
