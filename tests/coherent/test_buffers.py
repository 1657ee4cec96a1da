import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_coherent_lktd import CoherentPPO
from sb3_coherent_lktd.coherent import buffers
from sb3_coherent_lktd.coherent.blocks import history_of
from sb3_coherent_lktd.coherent.buffers import CoherentRolloutBuffer, block_edges
from tests.helpers import Call, Extractor, make, toy_envs, weights


@given(st.integers(1, 300), st.integers(1, 100), st.none() | st.integers(1, 300))
def test_blocks_cover_the_rollout_within_their_limits(n_steps, sequence_length, batch_size):
    edges = block_edges(n_steps, sequence_length, batch_size)
    lengths = np.diff(edges)
    assert (edges[0], edges[-1]) == (0, n_steps)
    assert 1 <= lengths.min() <= lengths.max() <= min(sequence_length, batch_size or n_steps, lengths.min() + 1)


@pytest.mark.parametrize(
    ("n_steps", "n_envs", "batch_size", "sequence_length", "sizes"),
    [
        (128, 1, 64, 32, [64, 64]),
        (100, 1, 64, 32, [50, 50]),
        (96, 1, 48, 32, [48, 48]),
        (32, 1, 8, 32, [8, 8, 8, 8]),
        (5, 3, 64, 32, [15]),
        (1, 3, 2, 32, [2, 1]),
        (70, 3, 64, None, [70, 70, 70]),
        (20, 3, 50, None, [40, 20]),
        (500, 1, 500, 32, [500]),
        (150, 1, 120, 30, [90, 60]),
        (37, 3, 20, 10, None),
    ],
)
def test_an_epoch_uses_every_step_once_with_its_stored_log_prob(n_steps, n_envs, batch_size, sequence_length, sizes):
    settings = {"n_steps": n_steps, "batch_size": batch_size, "sequence_length": sequence_length}
    model = make(CoherentPPO, toy_envs(*[9, 14, 100][:n_envs]), **settings, weight_std_init=0.5, learning_rate=0.0)
    buffer = model.learn(2 * n_steps * n_envs).rollout_buffer
    assert buffer.log_probs.shape == (n_steps, n_envs)
    buffer.advantages = buffer.returns = np.arange(n_steps * n_envs).reshape(n_envs, n_steps).T  # label each step

    with buffer.shuffling_critic_steps():
        batches = list(buffer.get(batch_size))
    for labels in ([batch.advantages for batch in batches], [batch.returns for batch in batches]):
        assert sorted(th.cat(labels).tolist()) == list(range(n_steps * n_envs))
    assert sizes is None or [len(batch.returns) for batch in batches] == sizes
    for batch in batches:
        values, log_prob, entropy = model.policy.evaluate_actions(batch.observations, batch.actions)
        assert len(entropy) == len(batch.returns)
        th.testing.assert_close(log_prob, batch.old_log_prob, atol=1e-4, rtol=0)
        th.testing.assert_close(values.flatten(), batch.old_values)
        assert batch.old_values.tolist() == buffer.values.T.flatten()[batch.returns.numpy()].tolist()
        history = history_of(batch.actions)
        for block in batch.advantages.view_as(history.restarts) if history.rows is None else batch.advantages[history.rows]:
            assert len((block // n_steps).unique()) == 1
            assert (block.unique_consecutive().diff() == 1).all()


@pytest.mark.parametrize(
    ("policy_kwargs", "blocks", "shuffled"),
    [
        ({}, 8, True),
        ({"features_extractor_class": Extractor}, 2, True),
        ({"features_extractor_class": Extractor}, 8, False),
        ({"features_extractor_class": Extractor, "share_features_extractor": False}, 8, True),
    ],
)
def test_the_critic_gets_single_steps_unless_many_blocks_pass_through_a_shared_network(policy_kwargs, blocks, shuffled):
    def watch(call):
        def evaluate(obs, actions, stock=call.model.policy.evaluate_actions):
            seen.append(history_of(actions).critic is not None)
            return stock(obs, actions)

        call.model.policy.evaluate_actions = evaluate

    seen, settings = [], {"n_steps": 64, "batch_size": 4 * blocks, "sequence_length": 4}
    buffer = make(CoherentPPO, **settings, policy_kwargs=policy_kwargs).learn(64, Call(end=watch)).rollout_buffer
    assert {*seen} == {shuffled}
    # Outside SB3's own `train`, a minibatch's rows belong together.
    buffer.returns = buffer.advantages = np.arange(64)[:, None]
    assert all(batch.returns.argsort().equal(batch.advantages.argsort()) for batch in buffer.get(16))


@pytest.mark.parametrize("normalize", [False, True])
def test_ppo_normalizes_advantages_over_the_rollout(normalize):
    """The gradient of one epoch, summed over its minibatches, is then that of the whole rollout."""

    def step(batch_size, learning_rate):
        settings = {
            "n_steps": 64,
            "n_epochs": 1,
            "sequence_length": 16,
            "max_grad_norm": 1e9,
            "normalize_advantage": normalize,
        }
        model = make(
            CoherentPPO,
            **settings,
            batch_size=batch_size,
            learning_rate=learning_rate,
            policy_kwargs={"optimizer_class": th.optim.SGD},
        )
        assert model.learn(64).normalize_advantage == normalize
        return model.policy.action_net.bias.detach() / 1e-6

    th.testing.assert_close(step(16, 1e-6), step(64, 4e-6), atol=0, rtol=1e-3)


def test_message_memory_grows_with_the_blocks_and_not_with_their_length(algo):
    def stored(n_steps, sequence_length):
        batch = {"batch_size": n_steps} if algo is CoherentPPO else {}
        model = make(algo, n_steps=n_steps, sequence_length=sequence_length, **batch).learn(n_steps)
        return sum(part.nbytes for part in model.rollout_buffer.messages)

    one_block = 4 * 2 * 6 * 7  # float32, 2 actions, 5 features and a bias
    assert stored(16, 8) == stored(160, 80) == 2 * one_block
    assert stored(160, 8) == 20 * one_block
    assert stored(160, None) == one_block


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_length": 4},
        {"beta": 0, "action_std_init": 0.01, "weight_std_init": 1},
        {"policy_kwargs": {"net_arch": [30]}},
    ],
)
def test_referring_to_large_messages_equals_copying_them(algo, settings, monkeypatch):
    copied = weights(make(algo, toy_envs(5, 40), **settings).learn(64))
    monkeypatch.setattr(buffers, "LARGE_MESSAGE", 0)
    th.testing.assert_close(weights(make(algo, toy_envs(5, 40), **settings).learn(64)), copied)


def test_a_custom_buffer_is_used(algo):
    class Scaled(CoherentRolloutBuffer):
        def __init__(self, *args, scale, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = scale

        def compute_returns_and_advantage(self, *args, **kwargs):
            super().compute_returns_and_advantage(*args, **kwargs)
            self.advantages *= self.scale

    model = make(algo, rollout_buffer_class=Scaled, rollout_buffer_kwargs={"scale": 0}).learn(16)
    assert not model.rollout_buffer.advantages.any()
