"""Register sb3-coherent-lktd with RL Zoo when, and only when, the Zoo is imported.

The Zoo checks ``--algo`` before it imports any package of the user's, so this has to be in place at interpreter
start-up. The wheel installs it as a top-level module, beside the ``.pth`` and ``.start`` files that call
:func:`install`. It runs in every Python process of the environment, so it imports nothing but ``os`` and ``sys``.
Set ``SB3_COHERENT_LKTD_NO_HOOK=1`` to turn it off.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

#: The Zoo's modules, and the function of ``sb3_coherent_lktd.zoo.registration`` to call once each has been imported.
_STEPS = {"rl_zoo3": "register_algorithms", "rl_zoo3.exp_manager": "register_experiments"}


class _Finder:
    """An import hook that delegates to the later finders on ``sys.meta_path``, and wraps the loader that they return."""

    failed = False

    def find_spec(self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name not in _STEPS:
            return None
        # Ask only the finders after this one: two hooks that each asked all the others would call each other for ever.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def register(self, name: str) -> None:
        if self.failed:
            return
        try:
            from sb3_coherent_lktd.zoo import registration

            getattr(registration, _STEPS[name])()
        except Exception as error:  # The stock Zoo has to keep working even if this package is broken.
            self.failed = True
            print(f"sb3-coherent-lktd could not register with RL Zoo: {error!r}", file=sys.stderr)


class _Loader:
    def __init__(self, loader: "Any", finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finder.register(module.__name__)


def install() -> None:
    """Put the finder on ``sys.meta_path``, once."""
    if os.environ.get("SB3_COHERENT_LKTD_NO_HOOK", "") not in ("", "0"):
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
