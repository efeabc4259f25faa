"""Lets the reference show a docstring's line that describes several arguments, as in `rank, world_size: ...`."""

import re

import griffe


class SharedArguments(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Joins the names with spaces that do not break, since Griffe takes what follows a plain space for a type."""
        if obj.docstring:
            names = re.compile(r"^    \w+(, \w+)+:", re.MULTILINE)
            obj.docstring.value = names.sub(lambda line: line[0].replace(", ", ",\xa0"), obj.docstring.value)
