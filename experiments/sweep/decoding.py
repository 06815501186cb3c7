"""The model on which a study's arms generate. A sweep has no use for the rounded copy, and decoding has."""

from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.demands import changing_bytes


def open_for_decoding(runtime: Runtime, arms: list[Arm]) -> tuple[Runtime, Demand]:
    """Closes `runtime`. Arms with several backbones round the original as they go, which has a demand of its own."""
    specs = [arm.for_decoding for arm in arms]
    is_alike = all(spec.rounded == specs[0].rounded and not spec.simulated for spec in specs)
    reopened = runtime.reopened(specs[0] if is_alike else runtime.spec)
    return reopened, Demand(workspace_bytes=0 if is_alike else changing_bytes(reopened.index, specs))
