"""What a dataset is: the spec, the traits that it declares, views of it, and how it is read and recognised."""

from loaderspec.specs._contract.adapting import reader_of
from loaderspec.specs._contract.borrowing import Restore, borrowed_generators, save_generators
from loaderspec.specs._contract.collating import Collator
from loaderspec.specs._contract.dataset import BuiltIn, Collate, Dataset, Deferred, Fetch, draw_item_key, finish
from loaderspec.specs._contract.faults import RowFault, UnreadableRowError
from loaderspec.specs._contract.fingerprint import (
    CHOICE_OF_ROWS,
    OPTIONS,
    ROW_WEIGHTS,
    Change,
    Fingerprint,
    Schedule,
    Widened,
    as_saved,
    changes,
    digest,
    digest_in_turn,
    fingerprint_of,
    source_fingerprints,
    spread,
    stated_facts,
    without_options,
)
from loaderspec.specs._contract.held_out import (
    as_evaluated,
    check_held_out,
    check_learned_as_saved,
    facts_named,
    has_same_source,
)
from loaderspec.specs._contract.mixtures import Mixture, StreamMixture
from loaderspec.specs._contract.options import compared_on_resume
from loaderspec.specs._contract.origins import datasets_within, origins_of
from loaderspec.specs._contract.own_data import OwnData
from loaderspec.specs._contract.own_dataset import OwnDataset, name_row
from loaderspec.specs._contract.reading import Reader, Step, StepReader
from loaderspec.specs._contract.remaking import learning_from, with_each_source, with_learned
from loaderspec.specs._contract.seeding import (
    Owned,
    OwnGenerators,
    next_draws,
    owns_generators,
    restore_states,
    seed_all,
    seed_host,
    state_of,
)
from loaderspec.specs._contract.spec import DataloaderSpec
from loaderspec.specs._contract.stream import SHUFFLE_BUFFER, Stream
from loaderspec.specs._contract.traits import (
    FIELD_READERS,
    REFERENCE,
    REGION,
    Counter,
    Traits,
    UncountedError,
    check_agree,
    checked_lengths,
    merged,
    padded,
    plan_of,
    to_json,
    traits_of,
)
from loaderspec.specs._contract.view import Selection, View
