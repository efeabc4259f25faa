"""A view that leaves out the rows that have no label."""

from typing import Any

import numpy as np

from loaderspec.specs._contract import Selection, stated_facts


class LabelledRows(Selection):
    """The rows of one source that have a label.

    A `split` deals out all of the source's rows, so that a row's part does not depend on which others have a label.
    """

    kept: np.ndarray

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.kept[indices]

    def fingerprint(self) -> dict[str, Any]:
        source = self.sources[0].dataset
        facts = stated_facts(getattr(source, "dataset", source))
        return {**facts, "rows without a label": len(source) - len(self)}
