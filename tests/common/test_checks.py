import numpy as np
import pytest

from sb3_coherent_lktd.common import checks


@pytest.mark.parametrize(
    ("reader", "typed", "meant"),
    [
        (checks.fraction, "1e-3", 0.001),
        (checks.fraction, " 1 ", 1.0),
        (checks.positive, np.float32(0.5), 0.5),
        (checks.non_negative, 0, 0.0),
        (checks.count, "1e2", 100),
        (checks.count, 64.0, 64),
        (checks.count, np.int64(3), 3),
        (checks.flag, "False", False),
        (checks.flag, "TRUE", True),
        (checks.flag, np.True_, True),
        (checks.flag, 0, False),
        (checks.optional(checks.count), "None", None),
        (checks.optional(checks.count), "none", None),
        (checks.optional(checks.count), "8", 8),
    ],
)
def test_values_are_read_as_meant(reader, typed, meant):
    value = reader("name", typed)
    assert value == meant
    assert type(value) is type(meant)


@pytest.mark.parametrize(
    ("reader", "typed"),
    [
        *[(checks.fraction, value) for value in (-0.1, 1.1, "nan", True, "0,01", [0.1], None, "")],
        *[(checks.positive, value) for value in (0, float("inf"), 10**400)],
        *[(checks.count, value) for value in (0, 2.5, "many")],
        *[(checks.flag, value) for value in (2, "maybe", None)],
        (checks.optional(checks.count), -1),
    ],
)
def test_an_error_has_the_name_the_value_and_what_is_allowed(reader, typed):
    with pytest.raises(ValueError, match=r"`name` must be \w+") as error:
        reader("name", typed)
    assert repr(typed) in str(error.value)
