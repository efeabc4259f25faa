"""What MDS and WebDataset share: rows that are a dict by column, some of whose values are pictures."""

from loaderspec.datasets._shards.collating import OneOf
from loaderspec.datasets._shards.dataset import RowDecoder, as_names, spec_of_columns
from loaderspec.datasets._shards.pictures import PictureOptions
