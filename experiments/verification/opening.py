"""From the path of `verify --against` to the reader of its format."""

from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.experiments.verification import contexts, llama_kl
from kimi_k3.experiments.verification.array_file import NAMES, ArrayFile
from kimi_k3.experiments.verification.arrays import open_arrays
from kimi_k3.experiments.verification.outside import Outside
from kimi_k3.offload.checkpoint.folder import Checkpoint


def open_outside(path: Path, model: Checkpoint) -> Outside:
    if path.is_dir():
        return contexts.read_folder(path, model.config)
    try:
        with path.open("rb") as file:
            head = file.read(len(llama_kl.MAGIC))
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror}.") from error
    if head == llama_kl.MAGIC:
        return llama_kl.LlamaKL(path, model)
    arrays = open_arrays(path, NAMES)
    if "logits" not in arrays:
        arrays |= open_arrays(path, (contexts.HIDDEN,))
    if arrays.keys() == {contexts.HIDDEN, "input_ids"}:
        ids, hidden = arrays["input_ids"], arrays[contexts.HIDDEN]
        if contexts.lack_last_rows(ids, hidden):
            return contexts.read_batch(path, ids, hidden, model.config)
    return ArrayFile(path, arrays, model)
