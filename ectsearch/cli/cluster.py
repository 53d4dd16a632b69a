"""The `submit` and `cluster` commands."""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ectsearch.cluster.command import Command
from ectsearch.errors import UserError

if TYPE_CHECKING:
    from ectsearch.cluster.jobs import JobClient

Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="The tune or train command, with its arguments.")
]

_LAUNCH_COMMANDS = {
    "slurm": "sbatch {name}.sbatch",
    "htcondor": "condor_submit {name}.sub",
    "kuberay": "kubectl apply -f {name}-kuberay.yaml",
    "cloud": "ray up {name}-aws.yaml",
    "docker": "docker build --file Dockerfile --tag IMAGE PATH_TO_A_CLONE",
}

logger = logging.getLogger(__name__)


def _parse_command(context: typer.Context, arguments: list[str]) -> Command:
    """Parse `arguments` with the subcommand's parser, so that an invalid option fails before the job is queued."""
    name = arguments[0]
    if name not in ("tune", "train"):
        raise UserError(f"COMMAND must be `tune` or `train`, not {name!r}. Append it last, as in `-- tune ect`.")
    root: Any = context.find_root()
    options = root.command.commands[name].make_context(name, arguments[1:], parent=root).params
    if options["address"]:
        raise UserError(f"Remove --address from `{name}`: the job connects to the cluster that it runs on.")
    paths = {option: Path(options[option]) for option in ("data", "out", "space") if options.get(option)}
    return Command(arguments, options["model"], **paths)


def _print_job_log(client: JobClient, job_id: str) -> None:
    try:
        job = client.stream_log(job_id, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        prefix = f"ectsearch submit --address {shlex.quote(client.address)}"
        logger.info(
            "Detached. The job is still running:\n  %s --attach %s\n  %s --stop %s", prefix, job_id, prefix, job_id
        )
        raise
    if job.status != "succeeded":
        raise UserError(f"Job {job.id} {job.status}: {job.message.rstrip('.')}. Submit it again to resume its run.")


def submit(
    context: typer.Context,
    address: Annotated[
        str, typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The URL of the Ray dashboard.")
    ],
    arguments: Arguments = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job id and return immediately.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check paths and resources and estimate the cost, on the cluster.")
    ] = False,
    code_paths: Annotated[
        list[Path] | None,
        typer.Option("--ship", help="Upload an additional module or package that the model imports. Repeatable."),
    ] = None,
    python: Annotated[
        str, typer.Option(help="The cluster's Python interpreter. It must have ectsearch's dependencies.")
    ] = "python",
    attach: Annotated[str | None, typer.Option(metavar="JOB", help="Stream a job's log from the start.")] = None,
    status: Annotated[str | None, typer.Option(metavar="JOB", help="Print a job's status.")] = None,
    stop: Annotated[str | None, typer.Option(metavar="JOB", help="Stop a job. Its run can be resumed.")] = None,
    list_jobs: Annotated[bool, typer.Option("--list", help="List the cluster's ectsearch jobs.")] = False,
) -> None:
    """Submit a search to a Ray cluster and stream its log. Ctrl-C detaches."""
    if sum(map(bool, (arguments, attach, status, stop, list_jobs))) != 1:
        raise UserError("Specify exactly one of `-- tune ...`, `-- train ...`, --attach, --status, --stop and --list.")
    command = _parse_command(context, [*arguments, *["--dry-run"] * dry_run]) if arguments else None

    from ectsearch.cluster.jobs import JobClient
    from ectsearch.report.text_table import format_table

    client = JobClient(address)
    if command:
        job_id = client.submit_job(command, python, code_paths or ())
        logger.info("Submitted job %s.", job_id)
        if detach:
            print(job_id)
        else:
            _print_job_log(client, job_id)
    elif attach:
        _print_job_log(client, attach)
    elif jobs := [client.stop_job(stop)] if stop else [client.get_job(status)] if status else client.list_jobs():
        print(format_table([], ([job.id, job.status, job.command] for job in jobs), alignments="<"))


def cluster(
    context: typer.Context,
    system: Annotated[
        Literal["slurm", "htcondor", "kuberay", "cloud", "docker"],
        typer.Argument(metavar="SYSTEM", help="slurm, htcondor, kuberay, cloud or docker."),
    ],
    arguments: Arguments = None,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path(),
    name: Annotated[str, typer.Option(help="The job or cluster name, and the prefix of the file names.")] = "ectsearch",
    nodes: Annotated[int, typer.Option(help="The number of training nodes.")] = 1,
    cpus: Annotated[int, typer.Option(help="CPUs per node.")] = 8,
    gpus: Annotated[int, typer.Option(help="GPUs per node.")] = 0,
    memory_gb: Annotated[int, typer.Option(help="Memory per node, in GB.")] = 32,
    hours: Annotated[int, typer.Option(help="The Slurm time limit. The job requeues itself before it expires.")] = 24,
    image: Annotated[str | None, typer.Option(help="The container image. Required for kuberay and cloud.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Write the files for Slurm, HTCondor, KubeRay, Ray's cloud launcher or Docker."""
    from ectsearch.cluster.files import JobResources, write_cluster_files

    if arguments:
        _parse_command(context, arguments)
    resources = JobResources(nodes, cpus, gpus, memory_gb, hours)
    paths = write_cluster_files(system, out, arguments or (), resources, name=name, image=image, overwrite=overwrite)
    print(*paths, sep="\n")
    logger.info("\nNext, run in that directory: %s", _LAUNCH_COMMANDS[system].format(name=name))
