"""The ensemble of the LKTD classes and of the callback, and ``predict_q``."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDSARSA, PosteriorWarning, QEnsembleCallback
from sb3_coherent_lktd.posterior import ensemble
from tests.helpers import Call, Extractor, saved, weights
from tests.lktd.helpers import discrete_env, discrete_envs, make

pytestmark = pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning", "ignore:LKTD needs one backward")
DATA = Path(__file__).parents[1] / "data"
WARM = {"temperature": 1e-3}
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


class Run:
    """A model with one update for each step after the 8th, and what holds its ensemble. It has its own temperature."""

    def __init__(self, cls, size=4, interval=3, **kwargs):
        own = {"ensemble_size": size, "ensemble_interval": interval}
        if cls is DQN:
            kwargs["policy_kwargs"] = {"optimizer_class": LKTD, "optimizer_kwargs": WARM} | kwargs.get("policy_kwargs", {})
        self.model = make(cls, train_freq=1, **kwargs, **({} if cls is DQN else own | WARM))
        self.source = QEnsembleCallback(**own) if cls is DQN else self.model

    def learn(self, steps, *callbacks):
        own = [] if self.source is self.model else [self.source]
        self.model.learn(steps, [*own, *callbacks], reset_num_timesteps=False)
        return self.source

    def reload(self, folder, **kwargs):
        self.model.save(folder / "model")
        cls, env = type(self.model), self.model.env
        if cls is DQN:
            self.source.save(folder / "ensemble")
            self.model = cls.load(folder / "model", env)
            self.source = QEnsembleCallback.load(folder / "ensemble", self.model, **kwargs)
        else:
            self.source = self.model = cls.load(folder / "model", env, **kwargs)
        return self.source


@pytest.fixture(params=[LKTDDQN, LKTDSARSA, DQN])
def cls(request):
    return request.param


class Branching(Extractor):
    def forward(self, observations):
        features = super().forward(observations)
        return features if features.sum().item() < 1e9 else -features


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {},
        lambda: {"policy_kwargs": {"features_extractor_class": Extractor}},
        lambda: {"policy_kwargs": {"features_extractor_class": Branching}},
        lambda: {
            "env": discrete_env(observation_space=spaces.Dict(a=IMAGE, b=spaces.Discrete(3))),
            "policy": "MultiInputPolicy",
        },
    ],
)
def test_the_samples_are_the_q_values_after_every_third_of_the_latest_updates(cls, arguments, monkeypatch):
    monkeypatch.setattr(ensemble, "_MAX_PAIRS", 3)
    run, seen = Run(cls, **arguments()), {}
    observation = run.model.env.observation_space.sample()

    def keep(call):
        seen[call.model._n_updates] = call.model.q_net(call.model.policy.obs_to_tensor(observation)[0])[0].detach()

    run.learn(13, Call(start=keep))
    q = run.learn(12, Call(start=keep)).predict_q(observation)
    np.testing.assert_allclose(q.samples, th.stack([seen[update] for update in (6, 9, 12, 15)]), atol=1e-5)
    assert {field.shape for field in (q.mean, q.std, q.lower, q.upper, q.votes)} == {(3,)}


def test_a_batch_gives_what_its_rows_give_and_leaves_the_model_alone(cls, monkeypatch):
    run, observations = Run(cls), np.random.randn(5, 3)
    source, before = run.learn(20), weights(run.model)
    rows = np.stack([source.predict_q(row).samples for row in observations], axis=1)
    for pairs in (2, 16):
        monkeypatch.setattr(ensemble, "_MAX_PAIRS", pairs)
        np.testing.assert_allclose(source.predict_q(observations).samples, rows, atol=1e-6)
    assert weights(run.model).equal(before) and run.model.q_net.training


def test_it_is_saved_and_carried_on(cls, tmp_path):
    run = Run(cls)
    before = run.learn(22).predict_q(np.ones(3)).samples
    np.testing.assert_array_equal(run.reload(tmp_path).predict_q(np.ones(3)).samples, before)
    np.testing.assert_array_equal(run.learn(1).predict_q(np.ones(3)).samples[:3], before[1:])
    np.testing.assert_array_equal(run.reload(tmp_path, ensemble_size=2).predict_q(np.ones(3)).samples[0], before[-1])


def test_the_zip_stays_one_that_sb3_reads_and_can_go_without_the_ensemble():
    model, small = make(LKTDDQN, ensemble_interval=1).learn(20), io.BytesIO()
    assert weights(DQN.load(saved(model))).equal(weights(model))
    model.save(small, exclude=["ensemble"])
    assert (len(LKTDDQN.load(saved(model)).ensemble), len(LKTDDQN.load(small).ensemble)) == (3, 0)
    model.set_parameters(small)
    assert len(model.ensemble) == 0


def test_files_of_format_1_keep_their_members():
    stock = DQN.load(DATA / "DQN-format-1.zip", device="cpu")
    model = LKTDDQN.load(DATA / "LKTDDQN-format-1.zip", device="cpu")
    for source, owner in [(QEnsembleCallback.load(DATA / "ensemble-format-1.pt", stock), stock), (model, model)]:
        samples = source.predict_q(np.ones(3)).samples
        assert len(np.unique(samples, axis=0)) == 3
        np.testing.assert_allclose(samples[-1], owner.q_net(th.ones(1, 3))[0].detach(), atol=1e-6)


def test_the_callback_saves_at_the_end_and_refuses_other_files(tmp_path):
    model = make(DQN).learn(20, QEnsembleCallback(ensemble_interval=1, save_path=tmp_path / "adam"))
    assert len(QEnsembleCallback.load(tmp_path / "adam.pt", model).ensemble) == 3
    with pytest.raises(ValueError, match="network with the tensors"):
        QEnsembleCallback.load(tmp_path / "adam", make(DQN, policy_kwargs={"net_arch": [6]}))
    th.save({"format_version": 99}, tmp_path / "newer.pt")
    with pytest.raises(ValueError, match="Upgrade"):
        QEnsembleCallback.load(tmp_path / "newer", model)
    with pytest.raises(ValueError, match="needs a DQN"):
        PPO("MlpPolicy", "CartPole-v1").learn(1, QEnsembleCallback())


def test_a_new_size_takes_effect_with_its_own_default_interval():
    model = LKTDDQN.load(saved(make(LKTDDQN, ensemble_size=0)), discrete_env(), ensemble_size=5000).learn(20)
    assert len(model.ensemble) == 3
    model.ensemble_size = 2
    assert len(model.learn(0).ensemble) == 2


def test_a_callback_does_not_mix_two_models():
    callback = QEnsembleCallback(ensemble_interval=1)
    assert [make(DQN, seed=seed).learn(20, callback) and len(callback.ensemble) for seed in (0, 1)] == [3, 3]


def test_keeping_an_ensemble_changes_no_weight(cls):
    (kept := Run(cls)).learn(20)
    (none := Run(cls, size=0)).learn(20)
    assert weights(kept.model).equal(weights(none.model))
    with pytest.raises(ValueError, match="`ensemble_size` above 0"):
        none.source.predict_q(np.ones(3))


@pytest.mark.parametrize(("layers", "size", "interval"), [([5], 1000, 5), ([256, 256], 124, 41)])
def test_the_default_is_what_fits_in_32_mb(layers, size, interval):
    model = make(LKTDDQN, policy_kwargs={"net_arch": layers})
    assert (model.ensemble.size, model.ensemble.interval) == (size, interval)


def test_a_thousand_members_on_ten_thousand_observations_take_little_more_than_their_result():
    model = make(LKTDDQN, ensemble_interval=1)
    for _ in range(1000):
        model.q_net.q_net[-1].bias.data.normal_()
        model.ensemble.record_update()
    tracemalloc.start()
    q = model.predict_q(np.random.randn(10_000, 3), estimator="ensemble")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert q.samples.shape == (1000, 10_000, 3) and peak < q.samples.nbytes + 80 * 2**20
    np.testing.assert_allclose(q.upper - q.lower, 2 * 1.96, atol=0.4)


def test_raw_observations_go_through_vec_normalize(cls):
    env, observation = VecNormalize(discrete_envs(5, scale=50)), np.array([30.0, -10, 5])
    source = Run(cls, env=env).learn(20)
    expected = source.predict_q(env.normalize_obs(observation)).mean
    assert (source.predict_q(observation, raw=True).mean == expected).all()
    assert (source.predict_q(observation).mean != expected).all()


def test_acting_on_the_mean_or_on_the_vote():
    model = make(LKTDDQN, ensemble_interval=1, policy_kwargs={"net_arch": []})
    model.q_net.q_net[0].weight.data.zero_()
    for bias in ([1, 0, 0], [1, 0, 0], [0, 0, 9]):
        model.q_net.q_net[0].bias.data = th.tensor(bias, dtype=th.float32)
        model.ensemble.record_update()
    assert model.ensemble_policy().predict(np.ones(3))[0] == 2
    assert model.ensemble_policy("Vote").predict(np.ones((2, 3)))[0].tolist() == [0, 0]
    assert evaluate_policy(model.ensemble_policy(), model.env, 1)[0] == 22


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(PosteriorWarning, match="worth") as caught:
        Run(LKTDDQN).learn(20).predict_q(np.ones(3))
    assert caught[-1].filename == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(LKTDDQN, ensemble_size=-1), "`ensemble_size` must be"),
        (lambda: make(LKTDDQN, ensemble_interval=0), "`ensemble_interval` must be"),
        (lambda: make(LKTDDQN, ensemble_size="1e9"), "`max_storage_mb`=4096. Lower `ensemble_size`"),
        (lambda: LKTDDQN.load(saved(make(LKTDDQN)), max_storage_mb=0.01), "`max_storage_mb`=0.01"),
        (lambda: QEnsembleCallback(ensemble_size=1.5), "`ensemble_size` must be"),
        (lambda: QEnsembleCallback().predict_q(np.ones(3)), "to `learn` first"),
        (lambda: make(LKTDDQN).predict_q(np.ones(3)), "no members.*train first"),
        (lambda: Run(LKTDDQN).learn(20).predict_q(np.ones(3), level=95), "`level` must be"),
        (lambda: Run(LKTDDQN).learn(20).predict_q(np.ones(4)), "Unexpected observation shape"),
        (lambda: Run(LKTDDQN).learn(20).predict_q(np.full(3, np.nan)), "holds a NaN"),
        (lambda: Run(LKTDDQN).learn(20).predict_q((np.ones(3), {})), "observation alone"),
        (lambda: LKTDDQN.load(saved(Run(LKTDDQN).learn(20))).predict_q(np.ones(3), raw=True), "needs the model's environment"),
        (lambda: make(LKTDDQN).ensemble_policy("median"), "`rule` must be"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
