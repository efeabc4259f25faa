"""Errors travel between ranks and workers."""

import pickle

from support import on_ranks

from loaderspec._errors import MissingFileError, ShortageError, UsedFolderError, WriteError


def test_errors_that_are_also_the_systems_survive_the_pickling_that_dask_installs():
    def main():
        from tblib import pickling_support

        pickling_support.install()
        for kind in MissingFileError, ShortageError, UsedFolderError, WriteError:
            copied = pickle.loads(pickle.dumps(kind("Mend it.")))
            assert (type(copied), str(copied)) == (kind, "Mend it.")

    on_ranks(1, main)
