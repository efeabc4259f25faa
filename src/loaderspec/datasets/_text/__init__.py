"""What the text datasets share: tokenizers, sentences and pairs, masking, corpora and Cerebras' layouts."""

from loaderspec.datasets._text.bert_files import dynamic_blocks, premasked_blocks
from loaderspec.datasets._text.cerebras import check_row_count, documents_of, is_table, listed_files
from loaderspec.datasets._text.dataset import StoredText, TextDataset, tensors
from loaderspec.datasets._text.masking import Masker, lowest
from loaderspec.datasets._text.mds_tokens import open_mds_tokens
from loaderspec.datasets._text.pairs import Pairs, PairSource, SourcesAlone
from loaderspec.datasets._text.sentences import Sentences
from loaderspec.datasets._text.token_files import is_bare, open_token_files, with_megatron_suffix
from loaderspec.datasets._text.token_rows import Asked, Corpus, Samples
from loaderspec.datasets._text.tokenizers import Encoder, vocabulary_meanings
from loaderspec.datasets._text.unicode_forms import Respeller
