"""The model-written tasks of `tests/data/tasks`. Their data's paths start from that folder."""

from pathlib import Path

import yaml

TASKS = Path(__file__).parents[1] / "data" / "tasks"


def task(name, **changes):
    [path] = TASKS.glob(f"*/{name}.yaml")
    config = yaml.safe_load(path.read_text())
    files = config["dataset_kwargs"]["data_files"]
    files["test"] = f"{path.parent.name}/{files['test']}"
    return config | changes


def choices(name="choices", **changes):
    """A short task of two choices."""
    form = {"output_type": "multiple_choice", "doc_to_choice": ["Hello", "import"], "doc_to_target": 0}
    config = task("sampled", task=name, metric_list=[{"metric": "acc"}], **form)
    del config["generation_kwargs"]
    return config | changes
