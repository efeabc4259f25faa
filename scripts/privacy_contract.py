"""An import-linter contract that goes by underscores, so that a new package is covered without being listed."""

from importlinter import Contract, ContractCheck, output


def may_import(importer, imported, packages):
    """A private package's modules, and a public package's private ones, are for that package alone.

    No module imports its own package's `__init__`: the contract against circles compares only siblings.
    """
    if importer.startswith(f"{imported}."):
        return False
    parts = imported.split(".")
    for depth in range(2, len(parts)):
        owner, child = ".".join(parts[:depth]), ".".join(parts[: depth + 1])
        is_hidden = parts[depth - 1].startswith("_") or (parts[depth].startswith("_") and child not in packages)
        if is_hidden and not f"{importer}.".startswith(f"{owner}."):
            return False
    return True


class Privacy(Contract):
    def check(self, graph, verbose):
        ours = sorted(module for module in graph.modules if module.startswith("loaderspec"))
        packages = {module.rpartition(".")[0] for module in ours}
        breaches = [
            f"{importer} -> {imported}"
            for imported in ours
            for importer in sorted(graph.find_modules_that_directly_import(imported))
            if not may_import(importer, imported, packages)
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(f"{breach}: use a package's __init__ from outside it, and its modules from inside.")
