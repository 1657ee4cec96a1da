"""What every algorithm here adds to its parent: settings, versioned files, and a stop at the first non-finite step."""

import contextlib
import copy
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_coherent_lktd.common import checks, migrations, saving
from sb3_coherent_lktd.common.calls import keeping_grad_mode
from sb3_coherent_lktd.common.settings import Settings

SelfChecked = TypeVar("SelfChecked", bound="CheckedAlgorithm")


class CheckedAlgorithm(BaseAlgorithm):
    """The base of every algorithm here. List it before the SB3 algorithm in a class's bases.

    A subclass's constructor sets ``settings``, and the class has a ``View`` for each of their fields.
    """

    settings: Settings = Settings()
    #: The attributes in the file that the model was loaded from, with nothing unpickled. Empty if it was not loaded.
    _saved_header: dict[str, Any] = {}  # noqa: RUF012
    #: Whether training is under way, so that a save is a callback's checkpoint
    _is_learning = False

    @property
    def _loaded_format(self) -> int | None:
        """The format of the file that the model was loaded from: 0 for a stock model's, and ``None`` if there was none."""
        return self._saved_header.get("format_version", 0) if self._saved_header else None

    def _setup_model(self) -> None:
        migrations.update_attributes(vars(self), self._loaded_format)
        self._read_settings()
        self.format_version = saving.FORMAT_VERSION
        super()._setup_model()  # type: ignore[safe-super]

    def _read_settings(self) -> None:
        """Move the values that SB3's ``load`` left in ``__dict__`` into ``settings``.

        Subclasses extend this with any checks that must run before the model is built.
        """
        self.settings.update({name: vars(self).pop(name) for name in self.settings.readers() if name in vars(self)})

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._keep_statistics()
        result = super()._setup_learn(*args, **kwargs)
        self._check_step(self._last_obs)
        return result

    def learn(
        self: SelfChecked, total_timesteps: int, callback: MaybeCallback = None, *args: Any, **kwargs: Any
    ) -> SelfChecked:
        """Train, with the arguments of SB3's ``learn``. TensorBoard's run is named after the class by default."""
        if len(args) < 2 and kwargs.get("tb_log_name") is None:
            kwargs["tb_log_name"] = type(self).__name__
        with self._learning():
            return super().learn(total_timesteps, callback, *args, **kwargs)  # type: ignore[safe-super]

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        before, self._is_learning = self._is_learning, True
        try:
            with keeping_grad_mode():
                yield
        finally:
            self._is_learning = before

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        checks.check_observation(observation)
        return super().predict(observation, *args, **kwargs)

    def _encoded(self, observation: Any) -> Any:
        """Convert an observation to the form that the policy takes. Subclasses that accept other forms override this."""
        return observation

    def _check_step(self, observations: Any, rewards: np.ndarray | float = 0.0, infos: Iterable[dict[str, Any]] = ()) -> None:
        """Raise if an observation or a reward of one environment step is not finite.

        Before raising, it restores ``VecNormalize``'s statistics from the last good step, and makes the next ``learn`` start
        with a reset.
        """
        try:
            checks.check_finite("observation", observations)
            for info in infos:
                if info.get("terminal_observation") is not None:
                    checks.check_finite("observation", info["terminal_observation"])
            checks.check_finite("reward", rewards)
        except ValueError:
            for statistics, moments in self._good_statistics:
                statistics.mean, statistics.var, statistics.count = moments
            self._last_obs = None
            raise
        self._keep_statistics()

    def _keep_statistics(self) -> None:
        """Remember ``VecNormalize``'s statistics. It replaces its arrays instead of writing to them, so no copy is needed."""
        self._good_statistics: list[tuple[Any, tuple[np.ndarray, np.ndarray, float]]] = []
        if (normalizer := self._vec_normalize_env) is not None:
            observed = vars(normalizer).get("obs_rms", {})
            every = [normalizer.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed])]
            self._good_statistics = [(each, (each.mean, each.var, each.count)) for each in every]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "settings", "_saved_header", "_good_statistics", "_is_learning"]

    def _values_to_save(self) -> dict[str, Any]:
        """Return values to save in addition to the attributes, or in their place.

        Each setting is saved under its own name, so that ``custom_objects`` can override it.
        """
        return dict(vars(self.settings))

    def _attachments(self) -> dict[str, Callable[[bool], Any]]:
        """Return a function for each extra file in the model's zip, keyed by the name that ``exclude`` and ``include`` use.

        Each function returns the state to save. Its argument says whether the user named it in ``include``, and so is willing
        to wait for a slow computation.
        """
        return {}

    def _load_attachments(self, path: saving.ModelPath) -> None:
        """Load the extra files that ``_attachments`` describes."""

    def save(self, path: saving.ModelPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model, as in SB3. If that fails, an earlier file at ``path`` is kept."""
        exclude, include, content = list(exclude or ()), list(include or ()), io.BytesIO()
        attached, flat = self._attachments(), copy.copy(self)  # SB3 saves ``__dict__``.
        vars(flat).update(self._values_to_save())
        super(CheckedAlgorithm, flat).save(content, exclude, [name for name in include if name not in attached])
        for name, get_state in attached.items():
            if name not in exclude and (state := get_state(name in include)) is not None:
                saving.attach(content, name, state)
        with saving.replacing(path, "zip") as file:
            file.write(content.getbuffer())

    @classmethod
    def load(cls: type[SelfChecked], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfChecked:
        """Load a model, with the arguments of SB3's ``load``."""
        model = super().load(path, *args, **kwargs, _saved_header=saving.read_header(path))
        model._load_attachments(path)
        return model
