"""A format of the kind that an outsider would write."""

import json

import numpy as np

from loaderspec import extend


class Pages(extend.BlockFormat):
    """Each line of a file is a block: a JSON object of columns."""

    suffixes = (".pages",)

    def blocks(self, file):
        start = 0
        for line in file.read().splitlines(keepends=True):
            yield extend.Block(len(json.loads(line)["id"]), start, start + len(line))
            start += len(line)

    def decode(self, data, block):
        columns = json.loads(data)
        return {name: cells if name == "word" else np.array(cells) for name, cells in columns.items()}


def write_pages(path, ids, block_rows=4):
    blocks = [list(ids[start : start + block_rows]) for start in range(0, len(ids), block_rows)]
    columns = [{"id": own, "x": [[at / 2, at] for at in own], "word": [f"w{at}" for at in own]} for own in blocks]
    path.write_text("".join(f"{json.dumps(block)}\n" for block in columns))
    return path


def pages(path, **options):
    return extend.BlockDataset(path, Pages(), **options).as_spec(shuffle=True, drop_last=False)
