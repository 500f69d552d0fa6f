"""A contract for import-linter: other folders use only what a folder's `__init__` offers."""

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        breaches = []
        for module in sorted(graph.modules):
            if graph.find_children(module):
                continue
            folder = module.rpartition(".")[0]
            for importer in sorted(graph.find_modules_that_directly_import(module)):
                if not f"{importer}.".startswith(f"{folder}."):
                    breaches.append(f"{importer} imports {module}. Import from {folder} instead.")
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
