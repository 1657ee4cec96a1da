"""The arguments that both agents add to SB3's, apart from ``config``."""

from dataclasses import dataclass
from typing import Any

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import Settings, setting


def _two_or_more(name: str, value: Any) -> int:
    if (count := checks.count(name, value)) < 2:
        checks.refuse(name, value, "2 or more, as one member has no spread")
    return count


@dataclass
class MemberSettings(Settings):
    """See :class:`CoherentDQN`, whose defaults these are."""

    n_chains: int = setting(10, _two_or_more)
    beta: float = setting(0.0, checks.fraction)
    prior_scale: float = setting(6.0, checks.non_negative)
    max_storage_mb: float = setting(checks.MAX_STORAGE_MB, checks.positive)
