"""The `[slurm]` table of a spec, or the file that DARE_SLURM_CONFIG names."""

import datetime
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.toml_files import convert

Positive = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]

# Known so that a typo is caught. Any other option goes in the `sbatch` table.
_SBATCH_OPTIONS = """
account begin chdir clusters comment constraint core_spec cores_per_socket cpu_freq cpus_per_gpu
cpus_per_task deadline dependency distribution exclude exclusive export gpu_bind gpu_freq gpus
gpus_per_node gpus_per_task gres gres_flags hint licenses mail_type mail_user mem mem_per_cpu
mem_per_gpu mincpus network nice nodelist nodes ntasks ntasks_per_node oversubscribe partition
prefer priority qos requeue reservation threads_per_core time time_min tmp wckey
""".split()  # noqa: SIM905
_RESERVED = """
array error job_name open_mode output parsable quiet signal test_only wait wrap
""".split()  # noqa: SIM905
_GPU_COUNTS = ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket")
# Such as gpu, gpu:2 or gres/gpu:a100:1, but not gpu:0.
_SOME_GPUS = re.compile(r"(gres[:/])?gpu(:.*)?(?<!:0)")
# Whoever asks for fewer megabytes than this has meant gigabytes.
_LEAST_MEGABYTES = 1024
_SUBMITIT_NAMES = {
    "timeout_min": "time",
    "mem_gb": "mem",
    "array_parallelism": "max_concurrent",
    "additional_parameters": "sbatch",
    "max_num_timeout": "max_requeues",
    "name": "job_name",
}


class SlurmOptions(msgspec.Struct, frozen=True):
    """How tasks are packed and submitted. The manual's table is made from the section below.

    Slurm
    -----
    setup : Shell lines that run first, such as `module load cuda`.
    max_concurrent : The most tasks that run at once, over all arrays.
    runs_per_task : How many runs one task does in turn. `time` must cover all of them.
    max_requeues : How many times in a row a task may be requeued without progress, which is a new
        save, or finished training or heads.
    signal_delay_s : How many seconds before its time limit a task is told to stop.
    job_name : The start of each Slurm job's name. The launcher finds its jobs by the end of the
        name, so do not rename them.
    use_srun : If false, the batch script uses no `srun`.
    srun_args : Arguments for that `srun`.
    sbatch : `[slurm.sbatch]` holds options that the launcher does not know, and passes on
        unchecked.
    """

    job_name: Annotated[str, msgspec.Meta(pattern=r"^[\w.+-]{1,60}\Z")] = "dare"
    max_concurrent: Positive | None = None
    runs_per_task: Positive = 1
    max_requeues: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 3
    signal_delay_s: Annotated[int, msgspec.Meta(ge=1, le=65_535)] = 30
    setup: list[str] = []
    use_srun: bool = True
    srun_args: list[str] = []
    sbatch: dict[str, Any] = {}

    @property
    def asks_for_gpu(self) -> bool:
        """Whether any sbatch option asks for one GPU or more."""
        resources = str(self.sbatch.get("gres", "")).split(",")
        for key in _GPU_COUNTS:
            if key in self.sbatch:
                resources.append(f"gpu:{self.sbatch[key]}")
        return any(_SOME_GPUS.fullmatch(resource.strip()) for resource in resources)


def _check_sbatch_option(key: str, value: Any, where: str) -> None:
    """Refuse an option that would break the launcher, or that cannot be meant."""
    if key in _RESERVED or not re.fullmatch(r"[a-z]\w+", key):
        raise UserError(f"In {where}: {key} is set by the launcher, or is no sbatch option.")
    if not isinstance(value, str | int | datetime.time) or not str(value).isprintable():
        raise UserError(f"In {where}: {key} must be a whole number or one line of text.")
    if value == "":
        raise UserError(f"In {where}: {key} is empty. Fill it in, or remove the line.")
    if key in ("nodes", "ntasks", "ntasks_per_node") and str(value) != "1":
        raise UserError(f"In {where}: {key} must be 1, since a run is one process.")
    if key.startswith("mem") and isinstance(value, int) and 0 < value < _LEAST_MEGABYTES:
        raise UserError(f'In {where}: Slurm reads {key} = {value} as megabytes. Write "{value}G".')


def _unknown_key(written: str, key: str, where: str) -> UserError:
    """Build the error for a key, with our name for it if it is one of submitit's."""
    meant = _SUBMITIT_NAMES.get(key.removeprefix("slurm_"))
    if meant:
        return UserError(f"Unknown key in {where}: {written!r}. Did you mean {meant!r}?")
    valid = [*SlurmOptions.__struct_fields__, *_SBATCH_OPTIONS]
    error = unknown_name(f"key in {where}:", written, valid)
    return UserError(f"{error} Any other sbatch option goes in the table [slurm.sbatch].")


def slurm_options(table: Mapping[str, Any], where: str) -> SlurmOptions:
    """Check a table of options, and gather those for sbatch. Errors name the table as `where`."""
    ours = {}
    passed_on = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key in SlurmOptions.__struct_fields__:
            ours[key] = value
        elif key in _SBATCH_OPTIONS or key in _RESERVED:
            passed_on[key] = value
        else:
            raise _unknown_key(written, key, where)
    options = convert(ours, SlurmOptions, where)
    for written, value in options.sbatch.items():
        passed_on[written.lstrip("-").replace("-", "_")] = value

    sbatch = {}
    for key, value in passed_on.items():
        if value is not False:
            _check_sbatch_option(key, value, where)
            sbatch[key] = value
    if passed_on.get("requeue") is False:
        sbatch["no_requeue"] = True
        options = msgspec.structs.replace(options, max_requeues=0)
    return msgspec.structs.replace(options, sbatch=sbatch)
