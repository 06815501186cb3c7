"""The model's stages as programs, so that weights can be paged between them.

Weights are arguments, so a stage compiles once for each kind of layer and shape of group, whatever the depth. It
compiles again for each kind of captures and edits at its sites.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import TRAITS, Inline, Stage, has_site, traceable


class Joined(Inline):
    """The `call` that runs several stages in one program, with the bits that each has when it is compiled alone.

    A barrier before each stage keeps XLA from fusing it with the others.
    """

    def __init__(self, sites: Sites = NO_SITES) -> None:
        super().__init__(sites)
        self._results: list[Any] = []

    def __call__(self, function: Stage, *arguments: Any) -> Any:
        if TRAITS[function].is_part:
            return super().__call__(function, *arguments)
        shared = {id(array) for array in (*self._results, *arguments) if isinstance(array, jax.core.Tracer)}
        leaves, structure = jax.tree.flatten(arguments)
        apart = iter(jax.lax.optimization_barrier([leaf for leaf in leaves if id(leaf) in shared]))
        arguments = jax.tree.unflatten(structure, [next(apart) if id(leaf) in shared else leaf for leaf in leaves])
        result = super().__call__(function, *arguments)
        given = set(map(id, leaves))
        self._results += [leaf for leaf in jax.tree.leaves(result) if id(leaf) not in given]
        return result


@functools.cache
def program_of(stage: Stage) -> Program:
    """Of a stage alone, or of a part with its stages `Joined`.

    Unused arguments are kept where there are states, so that a result can take the memory of one that is not read.
    """
    traits = TRAITS[stage]
    function = traceable(stage, Joined if traits.is_part else Inline)
    keep_unused = has_site(stage, "attn_heads")
    return Program(function, static_argnums=traits.static, donate_argnums=traits.overwritten, keep_unused=keep_unused)


def alone(stage: Stage, *arguments: Any) -> Any:
    """The `call` for stages that have no captures or edits."""
    return program_of(stage)(*arguments)


def copied(tree: Any) -> Any:
    """For arrays that a stage is about to overwrite."""
    return copy(tree) if jax.tree.leaves(tree) else tree


@compiled()
def copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
