"""A run's journal: what each start was given, and each step's loss and checksums. It imports no torch."""

from loaderspec._journal.comparing import Parting, compare, differences_in
from loaderspec._journal.layout import CONFIG, EXCLUDED, JOURNAL, Step
from loaderspec._journal.reading import Journal, NoJournalError, Start
from loaderspec._journal.writing import JournalWriter
