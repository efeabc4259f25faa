"""Conversations, and prompts with their responses: from a table's rows to ids and labels."""

from loaderspec.datasets._chat.dataset import Examples, store_examples
from loaderspec.datasets._chat.examples import Columns, read_conversation, read_pair, read_response
from loaderspec.datasets._chat.labelling import Labeller

__all__ = ["Columns", "Examples", "Labeller", "read_conversation", "read_pair", "read_response", "store_examples"]
