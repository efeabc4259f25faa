"""Opens files of tokens (HDF5, .npy, .bin), and reads the facts that are stored beside them."""

import codecs
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import h5py
import numpy as np

from loaderspec._corpus import (
    FILE_VERSION,
    MANIFEST,
    ORIGINS,
    SHARD_VERSION,
    VOCABULARY,
    Manifest,
    is_shard,
    read_manifest,
)
from loaderspec._errors import DataError
from loaderspec._formats import (
    Coding,
    Hdf5Reader,
    JoinedArray,
    MappedArray,
    StoredArray,
    megatron_index_of,
    open_hdf5,
    open_megatron,
)
from loaderspec._storage import File, Folder, Location, for_each_file, name_files, read_json
from loaderspec.datasets._text.corpus_tokenizer import CorpusTokenizer, common_tokenizer
from loaderspec.datasets._text.token_marks import Fields, check_fields, roles_of
from loaderspec.specs._batch import TOKEN_FIELD_ROLES

# Far above any vocabulary, and far below what two narrower tokens make when they are read as one.
LARGEST_ID = 1 << 24
# llm.c's shards open with 256 int32s: one of these numbers, a version and the token count.
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER = 1024
_VALUES_JUDGED = 1024
_OTHER_FORMATS = {
    b"PK\x03\x04\x00\x00\x08\x08": ("a file of torch.save", "Load it, and save the tokens with np.save"),
    b"PK\x03\x04\x14\x00": ("a zip archive", "Unpack it"),
    b"PK\x03\x04\x2d\x00": ("a zip archive, or a file of np.savez", "Unpack it"),
    b"\x1f\x8b\x08\x00": ("compressed with gzip", "Unpack it"),
    b"\x1f\x8b\x08\x08": ("compressed with gzip", "Unpack it"),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "Unpack it"),
    b"PAR1\x15": ("Parquet", "Rename it to end in .parquet, and read it with huggingface.spec"),
    b"\x93NUMPY": ("a NumPy array", "Rename it to end in .npy"),
    b"\x89HDF\r\n": ("an HDF5 file", "Rename it to end in .h5"),
    b"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull`"),
}
# How much is read from the start of a file to tell its format.
_HEAD_BYTES, _REMOTE_HEAD_BYTES = 64 << 10, 8 << 10


def with_megatron_suffix(entry: Location) -> Location:
    """Returns the .bin file of a Megatron pair, given its prefix or its .idx file. Other paths stay as they are."""
    if File(entry).suffix == ".idx":
        return f"{str(entry)[:-4]}.bin"
    is_prefix = not File(entry).suffix.endswith((".bin", ".npy", ".h5", ".json")) and File(f"{entry}.idx").exists()
    return f"{entry}.bin" if is_prefix and not Folder(entry).exists() else entry


class _TokenFile(NamedTuple):
    """One file's tokens, the arrays that go with them, such as labels, and the facts that it records."""

    tokens: StoredArray
    marks: Mapping[str, StoredArray] = {}
    facts: Mapping[str, Any] = {}
    other_arrays: Sequence[str] = ()
    tokenizer: CorpusTokenizer | None = None
    lines_before: int = 0


def open_token_files(
    files: Sequence[File], dtype: str | None, fields: Fields
) -> tuple[dict[str, JoinedArray], dict[str, Any]]:
    """Returns the files' arrays, joined and by name, and the facts that they record. The tokens have the name ""."""
    reader, facts = Hdf5Reader(), dict[str, Any]()
    manifests = {folder: read_manifest(folder) for folder in {file.parent for file in files if is_shard(file.name)}}

    def open_one(file: File) -> _TokenFile:
        return _open_shard(file, manifests[file.parent]) if is_shard(file.name) else _open(file, reader, dtype, fields)

    opened = list(for_each_file(open_one, files))
    facts["lines_before"] = {file: each.lines_before for file, each in zip(files, opened) if each.tokenizer}
    arrays = {"": JoinedArray([each.tokens for each in opened], "the tokens")}
    if tokenizers := [each.tokenizer for each in opened if each.tokenizer]:
        facts["tokenizer"] = common_tokenizer(tokenizers)
    for file, each in zip(files, opened):
        _add_facts(facts, file, **{"roles": {}, "fill_ids": [], **each.facts})
    facts["starts_with_end"] = all(each.tokenizer and each.tokenizer.starts_with_end for each in opened)
    for name in facts["roles"]:
        arrays[name] = JoinedArray([each.marks[name] for each in opened], repr(name), widens=True)
    _read_data_params(files, facts)
    stored = {*facts.get("features", ()), *(name for each in opened for name in each.other_arrays)}
    check_fields(name_files(files), sorted(stored), fields)
    check_ids_fit(name_files(files), arrays[""].dtype, facts.get("vocab_size"))
    # Ids are checked against the vocabulary as they are read, unless `pack` wrote all the files.
    facts["id_limit"] = facts.get("vocab_size") if len(tokenizers) < len(files) else None
    return arrays, facts


def is_bare(file: File) -> bool:
    """Whether a file may hold tokens without a header that gives their type, as NumPy's `tofile` writes them."""
    if file.suffix == ".npy":
        return not file.read(_REMOTE_HEAD_BYTES).startswith(np.lib.format.MAGIC_PREFIX)
    return file.suffix == ".bin"


def _open(file: File, reader: Hdf5Reader, dtype: str | None, fields: Fields) -> _TokenFile:
    if file.name.lower().endswith(".bin"):
        opened = _TokenFile(_open_bin(file, dtype))
    elif file.name.lower().endswith(".npy"):
        opened = _TokenFile(_open_bin(file, dtype) if dtype is not None and is_bare(file) else _open_npy(file))
    else:
        with open_hdf5(file) as hdf5:
            opened = _open_hdf5(hdf5, file, reader, fields)
    array = opened.tokens
    if array.dtype.kind not in "iu" or len(array.shape) not in (1, 3):
        raise DataError(
            f"{file} holds {array.dtype} of shape {array.shape}. Tokens are integers, either flat or shaped "
            "[examples, features, length]. For other HDF5 arrays, use the hdf5 dataset."
        )
    is_narrow = array.dtype.kind == "i" and array.dtype.itemsize <= 2 and len(array.shape) == 1
    is_judged = is_narrow and array.rows and not opened.marks and not opened.facts.get("fill_ids")
    if is_judged and (least := array.span(0, min(array.rows, 1 << 14)).min()) < 0:
        raise DataError(f"{file} has the id {least}, so its ids do not fit {array.dtype}. Save them unsigned.")
    return opened


def _open_shard(file: File, manifest: Manifest) -> _TokenFile:
    """Opens a shard of `pack` by what its manifest says, and so reads none of it."""
    if (listed := manifest.shards.get(file.name)) is None or listed.size != file.size:
        raise DataError(f"{file} is not the shard that {MANIFEST} lists. Copy it again, or run the same `pack` again.")
    attributes = manifest.attributes
    tokens = MappedArray(file, (listed.tokens,), dtype_named(attributes["dtype"]), listed.offset)
    facts = {"vocab_size": attributes["vocab_size"], "eos_id": attributes["eos_id"]}
    return _TokenFile(tokens, {}, facts, (), CorpusTokenizer(file.sibling(MANIFEST), attributes), listed.lines_before)


def _open_hdf5(opened: h5py.File, file: File, reader: Hdf5Reader, fields: Fields) -> _TokenFile:
    tokens, attributes = reader.array(opened, file, "data"), opened.attrs
    if "img_path" in opened or ("labels" in opened and tokens.shape[1:2] == (4,)):
        raise DataError(f"{file} holds multimodal or masked-LM samples. Read them with the hdf5 dataset.")
    examples = attributes.get("n_examples")
    if examples is not None and len(tokens.shape) == 3 and examples != tokens.rows:
        raise DataError(
            f"{file}: n_examples is {examples}, but 'data' has {tokens.rows} rows, so it may be half "
            "written. Write it again, or correct the attribute."
        )
    version = attributes.get("loaderspec_corpus_version", 0)
    if version == SHARD_VERSION and "tokenizer" not in attributes:
        raise DataError(f"{file} is a shard of a corpus, under another name. Read the folder that `pack` wrote.")
    if version > FILE_VERSION:
        raise DataError(f"{file} is a corpus of version {version}, which is not known yet. Upgrade loaderspec.")
    own = ("data", VOCABULARY, *[ORIGINS] * bool(version))
    others = {name: item for name in opened if name not in own and (item := opened.get(name))}
    # An array with a number for each token has this shape, whether `data` is flat or holds samples.
    shape = tokens.shape[::2]
    head = _VALUES_JUDGED if len(shape) == 1 else 1
    per_token = {name: item[:head] for name, item in others.items() if getattr(item, "shape", None) == shape}
    for name in per_token.keys() - {*fields, *TOKEN_FIELD_ROLES}:
        # The tokens under a second name say nothing new.
        if np.array_equal(per_token[name], opened["data"][:head]):
            del per_token[name]
    roles = roles_of(file, others, per_token, fields)
    if roles and len(shape) > 1:
        name = next(iter(roles))
        raise DataError(
            f"{file} has {name!r} beside samples that hold their own labels and mask. Read it with hdf5.spec, or to go "
            f"without it, set fields={{{name!r}: None}}."
        )
    facts: dict[str, Any] = {"roles": roles, "fill_ids": _fill_ids(opened, tokens) if len(shape) == 1 else []}
    marks = {name: reader.array(opened, file, name) for name in roles}
    if not version:
        return _TokenFile(tokens, marks, facts, list(others))
    facts |= {"vocab_size": int(attributes["vocab_size"]), "eos_id": int(attributes["eos_id"])}
    return _TokenFile(tokens, marks, facts, list(others), CorpusTokenizer(file, attributes))


def _fill_ids(opened: h5py.File, tokens: StoredArray) -> list[int]:
    """Returns the ids that a corpus declares to be padding or missing, less an end token that doubles as padding."""

    def declared(*names: str) -> set[int]:
        found = (holder.attrs.get(name) for holder in (opened, opened["data"]) for name in names)
        return {int(value) for value in found if isinstance(value, np.integer)}

    fills = {int(fill) for fill in Coding.of(tokens, "data").fills}
    return sorted(fills | declared("pad_id", "pad_token_id") - declared("eos_id", "eos_token_id"))


def check_ids_fit(place: str, dtype: np.dtype[Any], vocab_size: int | None) -> None:
    if vocab_size is not None and vocab_size > np.iinfo(dtype).max + 1:
        raise DataError(
            f"{place} holds {dtype}, too narrow for a vocabulary of {vocab_size}, so ids have overflowed. Write them "
            "again as uint32; or if they were, set dtype."
        )


def _add_facts(facts: dict[str, Any], file: File, **found: Any) -> None:
    for name, value in found.items():
        if value is not None and facts.setdefault(name, value) != value:
            what = "the fields " if name == "roles" else f"{name}="
            raise DataError(
                f"{file} has {what}{value!r}, but other files have {facts[name]!r}. Read them with separate specs."
            )


def dtype_named(name: str) -> np.dtype[Any]:
    with suppress(TypeError):
        if (dtype := np.dtype(name)).kind in "iu":
            return dtype
    raise DataError(f"Tokens cannot be of dtype {name!r}. Use uint8, uint16, uint32, int32 or int64.")


def _open_bin(file: File, dtype: str | None) -> MappedArray:
    if (index := megatron_index_of(file)) is not None:
        array = open_megatron(file, index)
        if dtype is not None and array.dtype != dtype_named(dtype):
            raise DataError(f"{index} says that its tokens are {array.dtype}, not {dtype}. Leave out dtype.")
        return array
    size, head = file.size, file.read(_HEAD_BYTES if file.is_at_hand else _REMOTE_HEAD_BYTES)
    words = np.frombuffer(head[: len(head) // 4 * 4], "<u4")
    if len(head) >= _LLM_C_HEADER and int(words[0]) in _LLM_C_DTYPES:
        return _untruncated(MappedArray(file, (int(words[2]),), np.dtype(_LLM_C_DTYPES[int(words[0])]), _LLM_C_HEADER))
    stored = dtype_named(dtype or "<u2")
    _check_they_are_tokens(file, head, None if dtype is None else stored)
    if size % stored.itemsize:
        raise DataError(
            f"{file} has {size} bytes, which is no whole number of {stored}. It is truncated, or set dtype."
        )
    return MappedArray(file, (size // stored.itemsize,), stored, 0)


def _check_they_are_tokens(file: File, head: bytes, given: np.dtype[Any] | None) -> None:
    """Refuses a bare file whose first bytes look like another format, or like tokens of another type."""
    for start, (kind, remedy) in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise DataError(f"{file} is {kind}, not bare tokens. {remedy}.")
    words = np.frombuffer(head[: len(head) // 4 * 4], "<u4")
    if len(words) < 16:
        return
    width = 0 if given is None else given.itemsize
    if width not in (1, 2) and _is_text(head):
        raise DataError(
            f"{file} is text, not tokens. Run `loaderspec pack` on it; or to train on its bytes, set dtype to uint8."
        )
    if words.any() and not words[1::2].any() and words.max() < 1 << 20 and width < 8:
        raise DataError(f"{file} looks like 64-bit tokens: all upper halves are 0. Set dtype to int64.")
    if given is None and np.mean(words < 1 << 16) > 0.5 and 0 < words.max() < 1 << 20:
        raise DataError(f"{file} looks like 32-bit tokens: most upper halves are 0. Set dtype to uint32 or uint16.")
    if width > 2 and np.mean(np.frombuffer(head, f"<u{width}", len(head) // width) >= LARGEST_ID) > 0.25:
        raise DataError(
            f"{file} does not hold tokens of {given}: read so, its ids are in the millions. Set dtype to the type that "
            "it was written with, such as uint16."
        )


def _is_text(head: bytes) -> bool:
    """Tells text from tokens, nearly all runs of which have a control character or a byte that breaks UTF-8."""
    encoding = "utf-16" if head.startswith(codecs.BOM_UTF16_LE) else "utf-8"
    with suppress(UnicodeError):
        return not re.search(r"[\0-\x08\x0e-\x1f]", codecs.getincrementaldecoder(encoding)().decode(head))
    return False


def _open_npy(file: File) -> MappedArray:
    head = io.BytesIO(file.read(_REMOTE_HEAD_BYTES))
    try:
        is_first_version = np.lib.format.read_magic(head) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(head)
    except (ValueError, EOFError) as error:
        raise DataError(
            f"{file} is truncated or is not a .npy array of numbers ({error}). If it holds bare tokens, as `tofile` "
            "writes them, set dtype. Otherwise save it again."
        ) from error
    if not shape or (is_fortran and sum(size > 1 for size in shape) > 1):
        raise DataError(f"{file} is a scalar or in Fortran order. Save np.ascontiguousarray(tokens) instead.")
    array = MappedArray(file, shape, dtype, head.tell())
    return array if dtype.hasobject else _untruncated(array)


def _untruncated(array: MappedArray) -> MappedArray:
    if array.file.size < array.end:
        raise array.file.truncated(array.file.size, array.end)
    return array


def _read_data_params(files: Sequence[File], facts: dict[str, Any]) -> None:
    """Adds to `facts` what Cerebras' writers leave in `data_params.json`."""
    for folder in dict.fromkeys(file.parent for file in files):
        file = folder.file("data_params.json")
        if not file.exists():
            continue
        params = read_json(file)
        processing = params.get("processing", {}) if isinstance(params, dict) else None
        if not isinstance(processing, dict) or not isinstance(params.get("features") or [], list):
            raise DataError(f"{file}: expected an object, with a list as its 'features'. Correct or remove the file.")
        _add_facts(facts, file, features=params.get("features") or None, vocab_size=processing.get("vocab_size"))
        _add_facts(facts, file, inverted_mask=bool(processing.get("inverted_mask")))
