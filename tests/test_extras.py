import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kimi_k3.offload.machine.cuda import JAX_VERSIONS


def test_the_cuda_extra_and_our_advice_leave_out_the_jax_that_refuses_consumer_gpus():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    [jax] = map(Requirement, project["optional-dependencies"]["cuda"])
    assert list(jax.specifier.filter(["0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0"])) == ["0.10.2", "0.11.2"]
    assert jax.specifier == SpecifierSet(JAX_VERSIONS)
