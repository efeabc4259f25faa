"""A small corpus that needs no download: the language reference that ships with Python."""

import h5py

from loaderspec._corpus.documents import Documents
from loaderspec._corpus.hdf5 import FILE_VERSION, write_attributes, write_tokens
from loaderspec._corpus.tokenising import Marking, describe_tokenizer
from loaderspec._storage import File, Folder, cached


def pydoc_corpus() -> File:
    """Returns the corpus, and packs it on first use. Runs know it by its bytes, so those must not change."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would leak training text into a held-out split.
    seen: set[str] = set()
    texts = []
    for name in sorted(topics):
        fresh = [part for part in topics[name].split("\n\n") if part not in seen]
        seen.update(fresh)
        texts.append("\n\n".join(fresh))

    def build(folder: Folder) -> None:
        tokenizer = describe_tokenizer("bytes", Marking())
        ids = tokenizer.encode(Documents(0, "", [], list(filter(None, texts)))).ids
        with h5py.File(folder.file("pydoc.h5").local_path(), "w") as file:
            write_tokens(file, len(ids), ids.dtype, [ids])
            write_attributes(file, FILE_VERSION, tokenizer.attributes)

    return cached("pydoc", [FILE_VERSION, texts], build, is_shared=False).file("pydoc.h5").pinned()
