import pytest

from sb3_coherent_lktd import CoherentSAC, CoherentTQC


@pytest.fixture(params=[CoherentSAC, CoherentTQC], ids=["sac", "tqc"])
def algo(request):
    return request.param
