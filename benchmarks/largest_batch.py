"""The largest batch that `jax.jit` trains in a given memory, and multiples of it under `fit`."""

import click
from cases import Case
from methods import Measurement, Task
from workloads import WORKLOADS

from shoehorn.profiler._sizes import parse_size

_BATCH_STEP = 8
_STEPS = 5


def _largest_under_jit(workload: str, limit: int) -> tuple[int, Measurement]:
    fitting: dict[int, Measurement] = {}
    batch, too_large = WORKLOADS[workload].batch_size, float("inf")
    while too_large - max(fitting, default=0) > _BATCH_STEP:
        result = Case(
            "`jax.jit`", "methods.jitted", Task(workload, batch, _STEPS), "nothing"
        ).timed()
        if "failure" in result:
            raise click.ClickException(f"jax.jit failed at batch {batch}: {result['failure']}")
        if result["peak_bytes"] <= limit:
            fitting[batch] = result
        else:
            too_large = batch
        in_proportion = batch * limit // result["peak_bytes"] // _BATCH_STEP * _BATCH_STEP
        least = max(fitting, default=0) + _BATCH_STEP
        batch = int(min(max(in_proportion, least), too_large - _BATCH_STEP))
    if not fitting:
        raise click.ClickException(f"jax.jit needs more than that for a batch of {_BATCH_STEP}.")
    return max(fitting.items())


def _row(batch: int, result: Measurement) -> str:
    if "failure" in result:
        return f"| {result['name']} | {batch} | {result['failure']} |"
    peak, seconds = result["peak_bytes"] / 2**20, result["step_seconds"]
    figures = f"{peak:,.0f} | {1e3 * seconds:,.1f} | {batch / seconds:,.0f}"
    return f"| {result['name']} | {batch} | {figures} |"


@click.command(help=__doc__)
@click.argument("workload", type=click.Choice(sorted(WORKLOADS)))
@click.argument("memory")
@click.option(
    "--times",
    type=click.IntRange(min=1),
    multiple=True,
    default=(4, 5, 6),
    show_default=True,
    help="A multiple to try. May be repeated.",
)
def main(workload: str, memory: str, times: tuple[int, ...]) -> None:
    limit = parse_size(memory)
    largest, jit = _largest_under_jit(workload, limit)
    click.echo(f"{workload} in {memory}, {jit['device']}\n")
    click.echo(
        "| Method | Batch | Peak, MiB | Step, ms | Examples a second |\n|---|--:|--:|--:|--:|"
    )
    click.echo(_row(largest, jit))
    for multiple in times:
        task = Task(workload, multiple * largest, _STEPS)
        case = Case(f"`fit`, {multiple} times", "methods.fitted", task, limit, "auto", False)
        click.echo(_row(task.batch_size, case.timed()))


if __name__ == "__main__":
    main()
