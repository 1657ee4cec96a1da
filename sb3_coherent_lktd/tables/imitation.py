"""Distil the policy that the regression learned into an agent, so that ``predict``, ``save`` and ``to_plain`` all give it."""

import dataclasses

import numpy as np

from sb3_coherent_lktd.tables.analysis import estimate
from sb3_coherent_lktd.tables.analysis.crossfit import Analysis
from sb3_coherent_lktd.tables.analysis.effects import Adjustments, Effects
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.model import TableModel

#: The number of updates with which the copy in :func:`imitate` learns the actions
UPDATES = 500


def adjusted_log(analysis: Analysis) -> Log:
    """Return the dataset with adjusted rewards, for a critic that does not model episode effects, trends or step lengths.

    The rewards become those of an average episode at an average time. They also compensate for the difference between the
    critic's fixed discount and that of a longer or shorter step.
    """
    log, equation = analysis.specification.log, analysis.specification.equation
    decisions, found = equation.decisions, equation.adjustments
    fit = estimate.fit_policy(equation, analysis.rule(decisions.next_states)[None])
    # The effect of a category is part of the state's value, so it is not removed.
    wordless = dataclasses.replace(decisions, words=decisions.words[:, :0])
    effects = fit.raw_residuals - Effects(wordless, Adjustments(found.by_episode, found.knots, found.seasons)).remove(
        fit.raw_residuals
    )
    next_values = equation.level + fit.next_values / np.where(decisions.discounts > 0, decisions.discounts, 1)
    timing = (decisions.discounts - decisions.gamma * ~log.terminations) * next_values
    return dataclasses.replace(log, rewards=decisions.rewards - (effects - effects.mean()) + timing)


def imitate(model: TableModel, copy: TableModel, actions: np.ndarray) -> None:
    """Train a model to take the given actions at its dataset's rows, without changing its critic or its behaviour model.

    An agent can clone the behaviour in its buffer. So a copy is trained as if these actions had been logged, and then adopts
    its clone as its policy. The weights that change in that last step are those that choose actions, and only they are copied.

    :param copy: A new model built from the same dataset.
    """
    copy.policy.load_state_dict(model.policy.state_dict())
    copy.replay_buffer.actions[: len(actions), 0] = copy.policy.stored_actions(actions)
    copy.learn_offline(UPDATES)
    before = {name: tensor.clone() for name, tensor in copy.policy.state_dict().items()}
    copy._clone_behaviour()
    acting = {name: tensor for name, tensor in copy.policy.state_dict().items() if not tensor.equal(before[name])}
    model.policy.load_state_dict(model.policy.state_dict() | acting)
