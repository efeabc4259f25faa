"""Turning a model's output for a batch into predictions: its scores, and the text that it generates."""

from loaderspec.models._predicting.columns import Predictions, classes_of, predictions_of, tokens_of, up_to_end
from loaderspec.models._predicting.generating import continuations, end_tokens, generated_after, references
