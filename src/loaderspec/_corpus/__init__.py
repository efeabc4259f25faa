"""`loaderspec pack`: from text to a corpus of tokens, in one file or a folder of shards. It imports no torch.

`documents` reads the text and `tokenising` encodes it. `shards` has a task's output, `hdf5` the form of those files,
`packing` runs the tasks, and `folder` is what they leave for a reader.
"""

from loaderspec._corpus.documents import TEXT_KINDS
from loaderspec._corpus.folder import MANIFEST, VOCABULARY_FILE, Manifest, is_shard, read_manifest, refuse_unfinished
from loaderspec._corpus.hdf5 import FILE_VERSION, ORIGINS, SHARD_VERSION, VOCABULARY, origins_between
from loaderspec._corpus.one_file import pack_file
from loaderspec._corpus.packing import Packed, pack_folder
from loaderspec._corpus.pydoc import pydoc_corpus
from loaderspec._corpus.shards import Packing
from loaderspec._corpus.tokenising import Marking, describe_tokenizer
