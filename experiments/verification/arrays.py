"""Named arrays in the files that other engines write: safetensors, `.npy` and `.npz`. None is read whole."""

import contextlib
import shutil
import tempfile
import weakref
import zipfile
import zlib
from pathlib import Path

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.offload.api.results import LOGITS_FORMAT
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor, read_header, read_metadata
from kimi_k3.offload.disk.files import File, home
from kimi_k3.offload.disk.writing import make_folder, require_space


def open_arrays(path: Path, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Those of `names` that the file has. A `.npy` file's array, or an archive's only one, gets the first name."""
    try:
        match path.suffix.lower():
            case ".npy":
                return {names[0]: _locate(File(path), str(path))}
            case ".npz":
                return _unpack(path, names)
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise K3Error(f"{path} is not a NumPy file of numbers: {error!s:.160}") from error
    try:
        return {name: tensor for name, tensor in read_header(File(path)).items() if name in names}
    except K3Error as error:
        if path.suffix.lower() == ".safetensors" or not path.is_file():
            raise
        raise K3Error(f"{path} must be a safetensors, .npy or .npz file with `{names[0]}`, or llama.cpp's.") from error


def is_ours(path: Path) -> bool:
    """Whether `Logits.save` wrote it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # NumPy's files, or null for the metadata
        return read_metadata(path).get("format") == LOGITS_FORMAT
    return False


def _locate(file: File, name: str) -> Tensor:
    file.watch()
    mapped = np.lib.format.open_memmap(file.path, "r")
    if not mapped.flags.c_contiguous:
        raise K3Error(f"{name} is in Fortran order. Save `np.ascontiguousarray` of it.")
    dtype = DTYPES["BF16"] if mapped.dtype == "V2" else mapped.dtype  # which is how NumPy stores ml_dtypes' bfloat16
    return Tensor(file, mapped.offset, dtype, mapped.shape)


def _unpack(path: Path, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Each member goes to a file without a name in the cache folder, since a compressed one cannot be read by rows."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        members = {names[0]: members["arr_0"]} if members.keys() == {"arr_0"} else members
        found = {}
        for name in members.keys() & set(names):
            cure = "Set KIMI_K3_HOME to a folder on another drive, or save it as safetensors."
            require_space(make_folder(home()), members[name].file_size, f"unpacking {path}", cure)
            scratch = tempfile.TemporaryFile(dir=home())  # noqa: SIM115 (it lives as long as its tensor)
            weakref.finalize(file := File(Path(f"/dev/fd/{scratch.fileno()}")), scratch.close)
            with archive.open(members[name]) as member:
                shutil.copyfileobj(member, scratch)
            scratch.seek(0)
            found[name] = _locate(file, f"`{name}` of {path}")
    return found
