"""Conversations, and prompts with their responses, on their way from a file's rows to ids and labels.

`sources` gives the rows. `dialects` and `pairs` read each as a `conversation`. `templates`, `answers` and `examples`
write that as text, `labelling` makes ids and labels of it, `storing` keeps those, and `dataset` reads them back.
"""

from loaderspec.datasets._chat.columns import checked_optional_cols
from loaderspec.datasets._chat.dataset import Examples
from loaderspec.datasets._chat.dialects import Options, read_chat
from loaderspec.datasets._chat.labelling import LABELLING_VERSION, Labelled, Labeller
from loaderspec.datasets._chat.pairs import PairOptions, read_pair
from loaderspec.datasets._chat.preprocessing import Preprocess, preprocessor
from loaderspec.datasets._chat.sources import Source, plain_rows
from loaderspec.datasets._chat.storing import by_column, store_examples
from loaderspec.datasets._chat.turns import CHATML, Targets, prompt_of, stored_example, turns_of
