"""Taking gradients back through a layer's router, and through a policy's state from a later token to an earlier one."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Array, Float

from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.batch import Sequence
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.offload.runner.reverse.tape import Tape
from kimi_k3.offload.runner.routing import Asked, Choice, ask_policies, choose
from kimi_k3.offload.runner.states import ScratchStates
from kimi_k3.router import router_logits


class Routers:
    """Making one routes each group again. Its input has the same bits, so the policy makes the very same choice."""

    def __init__(
        self,
        source: LayerSource,
        block: LeasedBlock,
        inputs: Mapping[Tape, Float[Array, "rows width"]],
        lengths: Mapping[Sequence, int],
    ) -> None:
        self._config = source.config
        self._block = block
        self._of_states: dict[Sequence, Any] = {}
        self._asked: dict[Tape, tuple[Array, Array, list[Asked]]] = {}
        store = ScratchStates(source.config, lengths)
        for tape, x in inputs.items():
            router = tape.group.weights(block).router
            logits = tape.again(router_logits, router, x)
            self._asked[tape] = x, logits, list(ask_policies(tape.again, source.index, store, router.bias, logits, x))

    def pull(self, tape: Tape, of_weights: Float[Array, "rows k"]) -> Float[Array, "rows width"]:
        """The gradient of the router's input. Give the groups from the last to the first."""
        x, logits, every = self._asked.pop(tape)
        router = tape.group.weights(self._block).router
        of_logits, of_inputs = None, []
        for asked in reversed(every):
            of_rows, of_input = self._pull_choice(
                tape, asked, router.bias, (logits, asked.chooser.input(x)), of_weights
            )
            of_logits = of_rows if of_logits is None else pullbacks.add(of_logits, of_rows)
            of_inputs += [] if of_input is None else [of_input]
        [total] = tape.pull(router_logits, (), (router,), (x,), of_logits).gradients
        return sum(of_inputs, total)

    def _pull_choice(self, tape: Tape, asked: Asked, bias: Array, inputs: tuple[Any, Any], of_weights: Any) -> Any:
        members, parts, chooser, choice = asked
        states = chooser.states or []
        earlier = {number: states[number] for number, part in enumerate(parts) if part.first.position}
        of_later = [self._of_states.pop(part.last.sequence, None) for part in parts] + [None] * (
            len(states) - len(parts)
        )
        gradient = Choice(None, of_weights[:, : choice.ids.shape[1]], None, of_later or None)
        tape.learned.watch(earlier)
        pulled = tape.pull(choose, (self._config,), (chooser, bias), inputs, gradient, members)
        self._of_states |= {
            parts[number].first.sequence: of_state for number, of_state in tape.learned.pop(earlier).items()
        }
        return pulled.gradients
