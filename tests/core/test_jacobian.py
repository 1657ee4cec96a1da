import numpy as np
import torch as th
from hypothesis import given
from hypothesis import strategies as st

from sb3_coherent_lktd.core.jacobian import Jacobian, Term

SIZES = st.integers(1, 4)


@given(SIZES, st.lists(st.tuples(SIZES, SIZES, st.lists(st.booleans(), min_size=1, max_size=3)), min_size=1, max_size=3))
def test_the_layer_wise_products_equal_those_of_the_dense_matrix(n, layers):
    """Each layer has a shape and some uses, which are factored or not."""
    generator = np.random.default_rng(0)

    def normal(*shape):
        return th.tensor(generator.standard_normal(shape))

    terms, blocks = {}, []
    for outputs, inputs, uses in layers:
        parts = [
            Term(normal(n, outputs), normal(n, inputs)) if factored else Term(normal(n, outputs * inputs)) for factored in uses
        ]
        terms[normal(outputs, inputs)] = parts
        blocks.append(sum(a.numpy() if b is None else np.einsum("no,ni->noi", a, b).reshape(n, -1) for a, b in parts))
    jacobian, dense = Jacobian(terms), np.hstack([block.reshape(n, -1) for block in blocks])
    scales, weights = {parameter: index + 0.5 for index, parameter in enumerate(terms)}, normal(n)

    def flat(tensors):
        return np.concatenate([tensor.numpy().ravel() for tensor in tensors])

    diagonal = flat(th.full_like(parameter, scale) for parameter, scale in scales.items())
    np.testing.assert_allclose(jacobian.gram(scales), dense * diagonal @ dense.T, atol=1e-10)
    np.testing.assert_allclose(jacobian.times({parameter: parameter for parameter in terms}), dense @ flat(terms), atol=1e-10)
    np.testing.assert_allclose(flat(jacobian.transposed_times(weights).values()), weights.numpy() @ dense, atol=1e-10)
