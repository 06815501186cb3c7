"""One step of training: the objective's gradient on some documents, and the optimiser's update."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from kimi_k3.errors import NotFinite
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.training.lora import Lora, Params
from kimi_k3.experiments.training.options import Hyperparameters
from kimi_k3.metrics import AgainstTeacher, TokenMetric
from kimi_k3.offload.api import learning
from kimi_k3.offload.api.reversal import Item, Reversal
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.saves import LIBRARY_BYTES
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.machine.compiled import Program
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.memory.footprint import FLOAT
from kimi_k3.offload.runner.spec import RunSpec

COPIES_ON_DEVICE = 7  # of the parameters: the two moments and an earlier step's, and the update's results
COPIES_IN_A_SAVE = 5


def cross_entropy(logits: Float[Array, "vocabulary"], target: Array, position: Array) -> Float[Array, ""]:
    return jax.nn.logsumexp(logits) - logits[target]


def divergence(logits: Float[Array, "vocabulary"], target: Array, position: Array, teacher: Array) -> Float[Array, ""]:
    """KL(teacher || arm)."""
    expected = jax.nn.log_softmax(teacher)
    return jnp.sum(jnp.exp(expected) * (expected - jax.nn.log_softmax(logits)))


LOSS, DIVERGENCE = TokenMetric(cross_entropy), AgainstTeacher(divergence)


class State(NamedTuple):
    params: Params
    optimizer: Any
    earlier: Params  # before the last update: the latest whose loss is known to be finite


class Stepped(NamedTuple):
    """A row of the table `steps`."""

    tokens: int  # that count
    loss: float  # for each of them, before the update
    gradient_norm: float  # before clipping
    learning_rate: float


class Trainer:
    def __init__(
        self, runtime: Runtime, arm: RunSpec, teacher: RunSpec | None, lora: Lora, options: Hyperparameters, steps: int
    ) -> None:
        self.lora = lora
        self.wave_tokens: int | None = None  # the most in one pass. The order of the gradient's sums follows from it
        self._runtime = runtime
        self._arm = arm
        self._teacher = teacher
        self._seed = options.seed
        self._schedule = _schedule(options, steps)
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(options.clip) if options.clip else optax.identity(),
            optax.adamw(self._schedule, options.beta1, options.beta2, weight_decay=options.weight_decay),
        )
        self._update = Program(partial(update, self._optimizer))

    def initial(self) -> State:
        with self._runtime.runner.working():
            params = self.lora.initial(self._seed)
            return State(params, self._optimizer.init(params), params)

    def plan(self, documents: list[Document]) -> Reversal:
        """For a step of these documents. No parameter is made."""
        size = FLOAT * self.lora.size
        beside = learning.learned_demand(size) + Demand(state_bytes=size)
        return self._reversal(self._runtime, self._items(self._arm, documents), beside)

    def step(self, state: State, number: int, documents: list[Document]) -> tuple[State, Stepped]:
        runtime = self._runtime

        def spec_for(made: learning.Made) -> RunSpec:
            return self._arm.with_edits(runtime.config, made.edits, runtime.settings.chunk_rows)

        with runtime.runner.working():
            linked = learning.link(runtime, spec_for, self.lora.edits, state.params)
            items = self._items(linked.spec, documents)
            values, grads = learning.value_and_grad(runtime, linked, items, self._reversal)
            tokens = max(1, sum(int(np.count_nonzero(item.next_tokens() >= 0)) for item in items))
            params, optimizer, norm, is_finite = self._update(state.params, state.optimizer, grads, np.float32(tokens))
            if not is_finite:
                raise NotFinite("The optimiser's update is NaN or infinite.")
            stepped = Stepped(tokens, sum(values) / tokens, float(norm), float(self._schedule(number)))
        return State(params, optimizer, state.params), stepped

    def _items(self, spec: RunSpec, documents: list[Document]) -> list[Item]:
        """The KL counts where a sweep's does, which needs no next token."""

        def item(document: Document) -> Item:
            prompt = Prompt(document.ids, document.images)
            if self._teacher:
                return Item(prompt, spec, DIVERGENCE, targets=document.counted.astype(np.int32) - 1)
            return Item(prompt, spec, LOSS, targets=np.append(document.targets[1:], np.int32(-1)))

        return list(map(item, documents))

    def _reversal(self, runtime: Runtime, items: list[Item], beside: Demand) -> Reversal:
        size = FLOAT * self.lora.size
        beside += Demand(state_bytes=COPIES_ON_DEVICE * size, host_bytes=COPIES_IN_A_SAVE * size + LIBRARY_BYTES)
        return Reversal(runtime, items, beside, teacher=self._teacher, wave_tokens=self.wave_tokens)


def update(
    optimizer: Any, params: Params, state: Any, grads: Params, tokens: Array
) -> tuple[Params, Any, Array, Array]:
    """`grads` are of the sum over the tokens. Also returns their mean's norm, and whether the results are finite."""
    mean = jax.tree.map(lambda array: array / tokens, grads)
    updates, state = optimizer.update(mean, state, params)
    params = optax.apply_updates(params, updates)
    norm = jnp.sqrt(sum(jnp.sum(array**2) for array in jax.tree.leaves(mean)))
    return params, state, norm, jnp.stack([jnp.isfinite(one).all() for one in jax.tree.leaves([params, norm])]).all()


def _schedule(options: Hyperparameters, steps: int) -> Any:
    """Neither the first step nor the last has a rate of 0."""
    peak, rising = options.learning_rate, int(options.warmup * steps)
    later = {
        "cosine": optax.cosine_decay_schedule(peak, steps - rising),
        "linear": optax.linear_schedule(peak, 0, steps - rising),
        "constant": optax.constant_schedule(peak),
    }[options.schedule]
    return (
        optax.join_schedules([optax.linear_schedule(peak / (rising + 1), peak, rising), later], [rising])
        if rising
        else later
    )
