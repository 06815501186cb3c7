"""The C++ kernels of `native/`, as JAX calls them."""

import functools

from kimi_k3.kernels.cpu import products, rounding, rows
from kimi_k3.kernels.kernel_set import Kernels


@functools.cache
def kernels_on(instruction_set: str) -> Kernels:
    """The set has the instruction set's name."""
    return Kernels(
        instruction_set,
        multiply=products.multiply,
        multiply_transposed=products.multiply_transposed,
        multiply_by_head=products.multiply_by_head,
        simulate=rounding.simulate,
        quantize=rounding.quantize,
        rms_norm=functools.partial(rows.rms_norm, instruction_set),
        blend=functools.partial(rows.blend, instruction_set),
        convolve=functools.partial(rows.convolve, instruction_set),
        differentiable_delta_rule=functools.partial(rows.delta_rule, instruction_set),
        attend=functools.partial(rows.attend, instruction_set),
        choose_keys=functools.partial(rows.choose_keys, instruction_set),
        unstack=functools.partial(rows.unstack, instruction_set),
        put_rows=functools.partial(rows.put_rows, instruction_set),
    )
