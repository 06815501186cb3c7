"""The kinds of attention. Each is one module, and `config.mixers` names one for each layer."""

from kimi_k3.mixers import kda, mla  # isort: skip (the order is that of their sites)
from kimi_k3.mixers import dsa
from kimi_k3.mixers.interface import MIXERS, Mixer, State, mixer_of, mixers_in

__all__ = ["MIXERS", "Mixer", "State", "dsa", "kda", "mixer_of", "mixers_in", "mla"]
