"""Metrics: the functions of the logits whose gradients a model takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class TokenMetric:
    """The sum of `function(logits, target, position)` over a prompt's positions, but for its last.

    It is given one position's logits [vocabulary] and the id of the next token. So no prompt's logits are held whole.

    TokenMetric(lambda logits, target, position: -jax.nn.log_softmax(logits)[target])
    """

    function: Callable[..., Any]


class AgainstTeacher(TokenMetric):
    """Its function also gets a teacher's logits at that position, as a fourth argument."""


# A function takes a prompt's logits [tokens, vocabulary]. Both kinds are JAX, and give a scalar.
Metric = Callable[[Any], Any] | TokenMetric
