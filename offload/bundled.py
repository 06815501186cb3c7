"""The small model and the held-out text that ship inside the package."""

from pathlib import Path

NANO = "k3-nano"
NANO_FOLDER = Path(__file__).with_name("data") / NANO
NANO_OUTPUTS = Path(__file__).with_name("data") / "nano-outputs.safetensors"  # for `doctor`
SAMPLE = Path(__file__).with_name("data") / "sample.jsonl"
