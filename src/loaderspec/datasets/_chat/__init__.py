"""Conversations, and prompts with their responses: from a table's rows to ids and labels."""

from loaderspec.datasets._chat.dataset import Examples, store_examples
from loaderspec.datasets._chat.examples import Columns, read_conversation, read_pair, read_response
from loaderspec.datasets._chat.labelling import Labelled, Labeller
from loaderspec.datasets._chat.preprocessing import Preprocess, preprocessor
from loaderspec.datasets._chat.turns import CHATML, Targets, prompt_of, stored_example, turns_of

__all__ = [
    "CHATML",
    "Columns",
    "Examples",
    "Labelled",
    "Labeller",
    "Preprocess",
    "Targets",
    "preprocessor",
    "prompt_of",
    "read_conversation",
    "read_pair",
    "read_response",
    "store_examples",
    "stored_example",
    "turns_of",
]
