"""The small model and the held-out text that ship inside the package."""

from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
NANO = "k3-nano"
NANO_FOLDER = DATA / NANO
NANO_OUTPUTS = DATA / "nano-outputs.safetensors"  # for `doctor`
SAMPLE = DATA / "sample.jsonl"
