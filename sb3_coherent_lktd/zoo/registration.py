"""Add our algorithms to RL Zoo, which has no plugin mechanism of its own."""

import functools
import importlib.util
import inspect
import io
import sys
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_coherent_lktd.agents.ddpg import CoherentDDPG
from sb3_coherent_lktd.agents.dqn import CoherentDQN
from sb3_coherent_lktd.coherent.a2c import CoherentA2C
from sb3_coherent_lktd.coherent.ppo import CoherentPPO
from sb3_coherent_lktd.coherent.sac import CoherentSAC
from sb3_coherent_lktd.coherent.td3 import CoherentTD3
from sb3_coherent_lktd.coherent.tqc import CoherentTQC
from sb3_coherent_lktd.common.checks import StorageLimitError
from sb3_coherent_lktd.common.masked_evaluation import VecOfferMasks, offers_masks
from sb3_coherent_lktd.lktd.dqn import LKTDDQN
from sb3_coherent_lktd.lktd.sarsa import LKTDSARSA

PACKAGE = "sb3_coherent_lktd"

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "coherent_a2c": CoherentA2C,
    "coherent_ddpg": CoherentDDPG,
    "coherent_dqn": CoherentDQN,
    "coherent_ppo": CoherentPPO,
    "coherent_sac": CoherentSAC,
    "coherent_td3": CoherentTD3,
    "coherent_tqc": CoherentTQC,
    "lktd_dqn": LKTDDQN,
    "lktd_sarsa": LKTDSARSA,
}


def register() -> None:
    """Add the Zoo names, their configs and their search spaces. Calling it again changes nothing.

    The start-up hook does this unless ``SB3_COHERENT_LKTD_NO_HOOK`` is set.
    """
    register_algorithms()
    register_experiments()


def hyperparams_path(algo: str) -> Path:
    """Return the path of a Zoo name's bundled config, which is inside an installed package or beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    root = package if (package / "hyperparams").is_dir() else package.parent
    return root / "hyperparams" / f"{algo}.yml"


def find_config(path: Path, *folders: Path) -> Path | None:
    """Return the packaged file that ``name.yml`` or ``hyperparams/name.yml`` refers to, if there is one.

    :param folders: Further folders to search, after the package's own.
    """
    places = [folder / path.name for folder in (hyperparams_path("").parent, *folders)]
    return next((place for place in places if path.parent in (Path(), Path("hyperparams")) and place.is_file()), None)


def register_algorithms() -> None:
    """Make the names known to every Zoo command."""
    import rl_zoo3
    from rl_zoo3 import callbacks, utils

    if not hasattr(utils, PACKAGE):
        _train_our_class_in_parallel(callbacks.ParallelTrainCallback)
        rl_zoo3.create_test_env = utils.create_test_env = _offering_masks(utils.create_test_env)
    utils.ALGOS.update(ALGORITHMS)
    _register_control_suite(sys.argv)
    setattr(utils, PACKAGE, sys.modules[PACKAGE])  # The Zoo evaluates `-params` values in that module's namespace.


def register_experiments() -> None:
    """Add what training and tuning need. This is separate because ``import rl_zoo3`` does not load ``exp_manager``."""
    from rl_zoo3 import exp_manager

    from sb3_coherent_lktd.zoo.search_spaces import CONVERTERS, SAMPLERS

    if hasattr(exp_manager, PACKAGE):
        return
    setattr(exp_manager, PACKAGE, sys.modules[PACKAGE])  # The Zoo evaluates `policy_kwargs` strings in that namespace.
    exp_manager.HYPERPARAMS_SAMPLER.update(SAMPLERS)
    exp_manager.HYPERPARAMS_CONVERTER.update(CONVERTERS)
    _redirect_default_config(exp_manager.ExperimentManager)
    _prune_oversized_trials(exp_manager.ExperimentManager)


def _register_control_suite(arguments: list[str]) -> None:
    """Import ``shimmy``, which registers DeepMind Control's tasks, if a command names one. The Zoo does not import it."""
    if any(argument.removeprefix("--env=").startswith("dm_control/") for argument in arguments):
        if not all(map(importlib.util.find_spec, ("shimmy", "dm_control"))):
            sys.exit("DeepMind Control is missing. Install the extra: pip install 'sb3-coherent-lktd[dmc]'")
        importlib.import_module("shimmy")


def _redirect_default_config(manager: Any) -> None:
    """Make the Zoo find our bundled configs.

    By itself it looks for ``<algo>.yml`` only in its own folder, and for a ``--conf-file`` only in the working directory.
    """
    stock = manager.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if self.algo in ALGORITHMS and not inspect.signature(stock).bind(self, *args, **kwargs).arguments.get("config"):
            self.config = str(hyperparams_path(self.algo))
        elif not Path(self.config).exists():
            self.config = str(find_config(Path(self.config)) or self.config)

    manager.__init__ = __init__


def _train_our_class_in_parallel(callback: Any) -> None:
    """Make ``ParallelTrainCallback`` load its copy of the model with our class. The stock class would ignore our settings."""
    stock = callback._init_callback

    @functools.wraps(stock)
    def _init_callback(self: Any) -> None:
        if not isinstance(self.model, CoherentSAC | CoherentTQC):
            return stock(self)
        self.model.save(file := io.BytesIO())
        stock(self)
        self._model = type(self.model).load(file, self.model.get_env(), self.model.device)
        self._model.set_logger(self.model.logger)

    callback._init_callback = _init_callback


def _offering_masks(create_test_env: Any) -> Any:
    """Wrap test environments so that action masks reach ``predict``. ``enjoy`` and ``record_video`` do not pass them."""

    @functools.wraps(create_test_env)
    def create(*args: Any, **kwargs: Any) -> VecEnv:
        env = create_test_env(*args, **kwargs)
        return VecOfferMasks(env) if offers_masks(env) else env

    return create


def _prune_oversized_trials(manager: Any) -> None:
    """Prune a trial whose model exceeds the storage limit, since the error would otherwise end the whole Optuna study.

    A sampler cannot avoid such trials, because it is not told the size of a discrete action space.
    """
    from optuna import TrialPruned

    stock = manager.objective

    @functools.wraps(stock)
    def objective(self: Any, trial: Any) -> float:
        try:
            return stock(self, trial)
        except StorageLimitError as error:
            raise TrialPruned(str(error)) from error

    manager.objective = objective
