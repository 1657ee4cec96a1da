"""Threads, Ctrl-C, damaged files, large sizes and other platforms."""

import gc
import io
import itertools
import pickle
import sys
import threading
import warnings
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from torch.nn.modules.module import _global_forward_pre_hooks

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDSARSA, LKTDPolicy, PosteriorWarning, QEnsembleCallback
from tests.helpers import Call, saved, weights
from tests.lktd.helpers import discrete_env, make
from tests.posterior.test_ensemble import Run

pytestmark = pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")


@pytest.fixture(params=[LKTDDQN, LKTDSARSA, DQN])
def cls(request):
    return request.param


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_four_threads_get_the_answers_of_one(cls, frequent_switches):
    run, observations = Run(cls), np.random.randn(24, 3)
    source, before = run.learn(20), weights(run.model)

    def ask(observation):
        return source.predict_q(observation).samples.tolist(), run.model.predict(observation, deterministic=True)[0]

    expected = [*map(ask, observations)]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(ask, observations)] == expected
    assert weights(run.model).equal(before)


def test_questions_from_another_thread_do_not_disturb_training(cls, frequent_switches):
    def ask():
        while not done.is_set():
            run.model.predict(np.ones(3), deterministic=True)
            run.source.predict_q(np.ones(3))

    (alone := Run(cls)).learn(20)
    alone.learn(20)
    (run := Run(cls)).learn(20)
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            run.learn(20)
        finally:
            done.set()
        asking.result()
    th.testing.assert_close(weights(run.model), weights(alone.model))


def interrupt(function, line):
    """Raise KeyboardInterrupt at a line of this package or of SB3. Returns how many of them ran."""
    counter = itertools.count(1)

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(("sb3_coherent_lktd", "stable_baselines3")):
            return None
        if event == "line" and next(counter) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with th.enable_grad():  # An interrupt on the way out of a `with` can skip its exit, in any program.
            function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return next(counter)


def test_ctrl_c_at_any_point_leaves_a_model_that_saves_and_goes_on(cls, tmp_path):
    (run := Run(cls, interval=1)).learn(12)
    lines = interrupt(lambda: run.learn(2), line=0)
    for line in np.linspace(1, lines - 1, 25, dtype=int):
        interrupt(lambda: run.learn(2), line)
        run.model.save_replay_buffer(tmp_path / "buffer")
        loaded = cls.load(saved(run.model), discrete_env())
        loaded.load_replay_buffer(tmp_path / "buffer")
        assert not weights(loaded.learn(1, reset_num_timesteps=False)).equal(weights(run.model))
        updates = run.source.ensemble.updates
        assert run.learn(2).ensemble.updates == updates + 2


def test_sarsa_goes_on_when_ctrl_c_comes_before_its_next_action(monkeypatch):
    def stop(*args, **kwargs):
        raise KeyboardInterrupt

    model = make(LKTDSARSA).learn(12)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model, "predict", stop)
        model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 13
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.next_actions[:21].min() >= 0


def test_the_callback_has_saved_before_ctrl_c_and_saves_with_the_model(tmp_path):
    def stop(call):
        if call.num_timesteps == 30:
            raise KeyboardInterrupt

    model, callback = make(DQN, policy=LKTDPolicy), QEnsembleCallback(ensemble_interval=1, save_path=tmp_path / "kept")
    with pytest.raises(KeyboardInterrupt):
        model.learn(99, [callback, Call(step=stop)])
    assert len(QEnsembleCallback.load(tmp_path / "kept", model).ensemble) == 1
    model.save(tmp_path / "model")
    assert len(QEnsembleCallback.load(tmp_path / "kept", model).ensemble) == 5
    model.learn(20)
    assert len(callback.ensemble) == 5


def test_a_failed_save_keeps_the_earlier_ensemble(cls, tmp_path):
    source = Run(cls).learn(20)
    source.save(path := tmp_path / "earlier.zip")
    earlier = path.read_bytes()
    source.ensemble.members.append(threading.Lock())
    with pytest.raises(TypeError, match="pickle"):
        source.save(path)
    assert path.read_bytes() == earlier and [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("length", [0, 10, 1000])
def test_a_cut_ensemble_is_named_and_can_be_left_out(length, tmp_path):
    model, damaged = Run(LKTDDQN).learn(20), io.BytesIO()
    with zipfile.ZipFile(saved(model)) as whole, zipfile.ZipFile(damaged, "w") as archive:
        for name in whole.namelist():
            archive.writestr(name, whole.read(name)[: length if name == "ensemble.pt" else None])
        (tmp_path / "cut.pt").write_bytes(whole.read("ensemble.pt")[:length])
    with pytest.raises(ValueError, match=r"ensemble\.pt is damaged.*`ensemble_size=0`"):
        LKTDDQN.load(damaged)
    assert weights(LKTDDQN.load(damaged, ensemble_size=0)).equal(weights(model))
    with pytest.raises(ValueError, match=r"cut\.pt is damaged"):
        QEnsembleCallback.load(tmp_path / "cut.pt", model)


def test_a_default_ensemble_with_too_few_members_is_announced(algo, recwarn):
    make(algo, policy_kwargs={"net_arch": [512, 512]}, ensemble_size=3)
    assert not recwarn
    with pytest.warns(match="room for 31 members.*`ensemble_size`"):
        make(algo, policy_kwargs={"net_arch": [512, 512]})


def test_many_discrete_observations_are_not_made_one_hot_at_once():
    model, sizes = Run(LKTDDQN, env=discrete_env(observation_space=spaces.Discrete(10_000))).learn(12), []
    model.q_net.features_extractor.register_forward_hook(lambda *args: sizes.append(args[-1].numel()))
    assert model.predict_q(np.arange(1000)).mean.shape == (1000, 3) and max(sizes) * 4 < 10 * 2**20


def test_deleting_a_model_frees_its_replay_buffer_at_once(cls):
    model = make(cls, policy=LKTDPolicy).learn(12)
    gc.collect()
    buffer = weakref.ref(model.replay_buffer)
    del model
    assert buffer() is None


def test_a_users_hook_on_all_modules_sees_the_calls_of_an_update():
    network, called = make(LKTDDQN).q_net, []
    with th.nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        network.linearize(th.ones(2, 3))
    assert {*network.q_net} <= {*called}


def test_the_hook_on_all_modules_lasts_until_the_networks_first_call():
    gc.collect()
    th.nn.Identity()(0)
    before = dict(_global_forward_pre_hooks)
    known = make(DQN, policy=LKTDPolicy), make(LKTDDQN)
    assert _global_forward_pre_hooks == before
    swaps = [make(DQN, policy_kwargs={"optimizer_class": LKTD}) for _ in known]
    assert len(_global_forward_pre_hooks) == 1
    for model in swaps:
        model.predict(np.ones(3), deterministic=True)
    assert _global_forward_pre_hooks == before


def test_a_network_that_was_pickled_with_its_hooks_opens():
    assert pickle.loads(b"csb3_coherent_lktd.lktd.follower\n_Hook\n)R.")(th.nn.Identity(), ()) is None


@pytest.mark.parametrize("cls", [LKTDDQN, DQN])
@pytest.mark.parametrize("scale", [0.1, -300])
def test_costs_in_the_hundreds_get_a_warning_that_is_saved_too(cls, scale, tmp_path):
    run = Run(cls, env=TransformReward(discrete_env(), lambda reward: scale * (1 + reward)), learning_rate=1e-3)
    for source in (run.learn(70), run.reload(tmp_path)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PosteriorWarning)
            source.predict_q(np.ones(3))
        assert any("no posterior" in str(warning.message) for warning in caught) == (scale == -300)


def test_one_seed_set_twice_gives_one_run(cls):
    model = make(cls, policy=LKTDPolicy, policy_kwargs={"net_arch": [128, 128]}).learn(12)
    start, results = weights(model), []
    for _ in range(2):
        th.nn.utils.vector_to_parameters(start.clone(), model.policy.parameters())
        model.set_random_seed(3)
        model.train(3, 8)
        results.append(weights(model))
    assert results[0].equal(results[1]) and not results[0].equal(start)


@pytest.mark.parametrize("semi_gradient", [True, False])
def test_indices_of_32_bits_give_the_same_run(algo, semi_gradient):
    class Narrow(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            samples = super()._get_samples(batch_inds.astype(np.int32), env)
            return samples._replace(actions=samples.actions.int())

    runs = [weights(make(algo, replay_buffer_class=cls, semi_gradient=semi_gradient).learn(20)) for cls in (None, Narrow)]
    assert runs[0].equal(runs[1])
