"""Datasets with a file for each row: the table that lists them, their labels, and what is worked out once of each."""

from loaderspec._listings.files import ListedFiles
from loaderspec._listings.once import computed_once
from loaderspec._listings.tables import Listing, number_classes
