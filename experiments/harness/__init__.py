"""Task scores through lm-evaluation-harness. This needs the `eval` extra."""

from kimi_k3.experiments.harness.model import HarnessModel

__all__ = ["HarnessModel"]
