import json
from typing import Annotated

import typer
from rich.table import Table

from pyops.cli._console import console
from pyops.info import describe


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Print the build, the instruction set in use and the devices."""
    facts = describe()
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    cuda = facts["cuda_problem"] or (
        f"CUDA {facts['cuda_version']}, architectures {facts['cuda_architectures']}"
    )
    rows = {
        **facts["versions"],
        "compiler": facts["compiler"],
        "system": facts["system"],
        "CPU": f"{facts['processor']}, {facts['threads']} threads",
        "CPU kernels": f"{facts['instruction_set']} (of {', '.join(facts['instruction_sets'])})",
        "GPUs": "\n".join(facts["gpus"]) or "none",
        "driver": f"for CUDA {facts['cuda_driver']}" if facts["cuda_driver"] else "none",
        "CUDA kernels": cuda,
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for row in rows.items():
        table.add_row(*row)
    console().print(table)
