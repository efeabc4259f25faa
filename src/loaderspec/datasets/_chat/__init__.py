"""Turns conversations, and prompts with their responses, from a file's rows into ids and labels.

`sources` gives the rows, and `dialects` and `pairs` read each as a `conversation`. `templates` and `answers`
write that as text, `labelling` makes ids and labels of it, `storing` caches those, and `dataset` reads them.
"""

from loaderspec.datasets._chat.dataset import Examples
from loaderspec.datasets._chat.dialects import DialectOptions, read_chat
from loaderspec.datasets._chat.labelling import LABELLING_VERSION, Labelled, Labeller
from loaderspec.datasets._chat.pairs import PairOptions, read_pair
from loaderspec.datasets._chat.sources import ChatFiles, plain_rows
from loaderspec.datasets._chat.storing import by_column, stored_examples
from loaderspec.datasets._chat.turns import CHATML, Targets, prompt_of, stored_example, turns_of
