"""What a model says about a batch: its scores as columns, and the text that it generates."""

from loaderspec.models._predicting.columns import Columns, classes_of, columns_of, tokens_of, up_to_end
from loaderspec.models._predicting.generating import continuations, end_tokens, references
