"""Opening token files (HDF5, .npy, .bin) and the facts stored beside them."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec._formats import Hdf5Reader, MappedArray, StoredArray, megatron_index_of, open_hdf5, open_megatron
from loaderspec._storage import File, Folder, Location, read_json

# llm.c's shards open with 256 int32s: one of these numbers, a version and the token count.
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024
_OTHER_FORMATS = {
    b"PK\x03\x04\x00\x00\x08\x08": ("a file of torch.save", "Load it, and save the tokens with np.save"),
    b"\x93NUMPY": ("a NumPy array", "Rename it to end in .npy"),
    b"\x89HDF\r\n": ("an HDF5 file", "Rename it to end in .h5"),
    b"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull`"),
}
# What is read of a file to tell its format. Of a remote one, less.
_HEAD_BYTES, _REMOTE_HEAD_BYTES = 64 << 10, 8 << 10


def with_megatron_suffix(entry: Location) -> Location:
    """Megatron names a pair of files by what their names share."""
    if File(entry).suffix == ".idx":
        return f"{str(entry)[:-4]}.bin"
    is_prefix = not File(entry).suffix.endswith((".bin", ".npy", ".h5", ".json")) and File(f"{entry}.idx").exists()
    return f"{entry}.bin" if is_prefix and not Folder(entry).exists() else entry


def open_tokens(file: File, reader: Hdf5Reader, dtype: str | None, facts: dict[str, Any]) -> StoredArray:
    """One file's tokens. What the file says of itself is added to `facts`."""
    if file.name.lower().endswith(".bin"):
        array: StoredArray = _open_bin(file, dtype)
    elif file.name.lower().endswith(".npy"):
        array = _open_npy(file)
    else:
        with open_hdf5(file) as opened:
            array = reader.array(opened, file, "data")
            if "img_path" in opened or ("labels" in opened and array.shape[1:2] == (4,)):
                raise DataError(f"{file} holds multimodal or masked-LM samples. Read them with the hdf5 dataset.")
            if "loaderspec_corpus_version" in opened.attrs:
                _agree(facts, file, vocab_size=int(opened.attrs["vocab_size"]), eos_id=int(opened.attrs["eos_id"]))
                facts.setdefault("tokenizer", str(opened.attrs["tokenizer"]))
            examples = opened.attrs.get("n_examples")
            if examples is not None and len(array.shape) == 3 and examples != array.shape[0]:
                raise DataError(
                    f"{file}: n_examples is {examples}, but 'data' has {array.shape[0]} rows, so it may be half "
                    "written. Write it again, or correct the attribute."
                )
    if array.dtype.kind not in "iu" or len(array.shape) not in (1, 3):
        raise DataError(
            f"{file} holds {array.dtype} of shape {array.shape}. Tokens are integers, either flat or shaped "
            "[examples, features, length]. For other HDF5 arrays, use the hdf5 dataset."
        )
    if array.dtype.kind == "i" and array.dtype.itemsize <= 2 and len(array.shape) == 1:
        _warn_of_overflow(file, array)
    return array


def _warn_of_overflow(file: File, array: StoredArray) -> None:
    if (least := array.span(0, min(array.shape[0], 1 << 14)).min(initial=0)) < 0:
        warn(f"{file} has the id {least}: its ids may not fit {array.dtype}. Save them unsigned.")


def _agree(facts: dict[str, Any], file: File, **found: Any) -> None:
    for name, value in found.items():
        if value is not None and facts.setdefault(name, value) != value:
            raise DataError(
                f"{file} has {name}={value!r}, but other files have {facts[name]!r}. Read them with separate specs."
            )


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise DataError(f"dtype {name!r} is not known. Use uint8, uint16, uint32, int32 or int64.") from None


def _open_bin(file: File, dtype: str | None) -> MappedArray:
    if (index := megatron_index_of(file)) is not None:
        array = open_megatron(file, index)
        if dtype is not None and array.dtype != dtype_named(dtype):
            raise DataError(f"{index} says that its tokens are {array.dtype}, not {dtype}. Leave out dtype.")
        return array
    size, head = file.size, file.read(_HEAD_BYTES if file.is_at_hand else _REMOTE_HEAD_BYTES)
    words = np.frombuffer(head[: len(head) // 4 * 4], "<u4")
    if len(head) >= _LLM_C_HEADER and int(words[0]) in _LLM_C_DTYPES:
        return _whole(MappedArray(file, (int(words[2]),), np.dtype(_LLM_C_DTYPES[int(words[0])]), _LLM_C_HEADER))
    stored = dtype_named(dtype or "<u2")
    _check_they_are_tokens(file, head, None if dtype is None else stored.itemsize)
    if size % stored.itemsize:
        raise DataError(
            f"{file} has {size} bytes, which is no whole number of {stored}. It is truncated, or set dtype."
        )
    return MappedArray(file, (size // stored.itemsize,), stored, 0)


def _check_they_are_tokens(file: File, head: bytes, width: int | None) -> None:
    """A .bin file does not say what it holds. `width` is that of a token, if the user has given one."""
    for start, (kind, remedy) in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise DataError(f"{file} is {kind}, not bare tokens. {remedy}.")
    words = np.frombuffer(head[: len(head) // 4 * 4], "<u4")
    if len(words) < 16:
        return
    if words.any() and not words[1::2].any() and words.max() < 1 << 20 and (width or 0) < 8:
        doubt = f"{file} looks like 64-bit tokens: all upper halves are 0. Set dtype to int64."
        if width is None:
            raise DataError(doubt)
        warn(doubt)
    elif width is None and np.mean(words < 1 << 16) > 0.5 and 0 < words.max() < 1 << 20:
        raise DataError(f"{file} looks like 32-bit tokens: most upper halves are 0. Set dtype to uint32 or uint16.")
    elif width is None and re.fullmatch(rb"[\t\n\r -~]+", head):
        warn(f"{file} looks like text. Run `loaderspec pack` on it, or set dtype to confirm.")


def _open_npy(file: File) -> MappedArray:
    head = io.BytesIO(file.read(_REMOTE_HEAD_BYTES))
    try:
        is_first_version = np.lib.format.read_magic(head) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(head)
    except (ValueError, EOFError) as error:
        raise DataError(f"{file} is truncated or is not a .npy array of numbers ({error}). Save it again.") from error
    if not shape or (is_fortran and sum(size > 1 for size in shape) > 1):
        raise DataError(f"{file} is a scalar or in Fortran order. Save np.ascontiguousarray(tokens) instead.")
    array = MappedArray(file, shape, dtype, head.tell())
    return array if dtype.hasobject else _whole(array)


def _whole(array: MappedArray) -> MappedArray:
    if array.file.size < array.end:
        raise array.file.truncated(array.file.size, array.end)
    return array


def read_data_params(files: Sequence[File], facts: dict[str, Any]) -> None:
    """Add what Cerebras' writers leave in `data_params.json`."""
    for folder in dict.fromkeys(file.parent for file in files):
        file = folder.file("data_params.json")
        if not file.exists():
            continue
        params = read_json(file)
        processing = params.get("processing", {}) if isinstance(params, dict) else None
        if not isinstance(processing, dict) or not isinstance(params.get("features") or [], list):
            raise DataError(f"{file}: expected an object, with a list as its 'features'. Correct or remove the file.")
        _agree(facts, file, features=params.get("features") or None, vocab_size=processing.get("vocab_size"))
        _agree(facts, file, inverted_mask=bool(processing.get("inverted_mask")))
