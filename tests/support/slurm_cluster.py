"""A private one-node Slurm on loopback, with all of its files in a temporary folder."""

import getpass
import ipaddress
import os
import shutil
import socket
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from support.commands import wait_for

_PROGRAMS = ("munged", "slurmctld", "slurmd", "slurmdbd", "mariadbd", "sbatch", "sacctmgr")
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])


def why_no_slurm():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        return f"A private Slurm needs {', '.join(missing)} (docs/development.md)."
    if os.geteuid():
        return "A private Slurm needs root."
    # The daemons bind to whatever the host's name resolves to.
    with suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    return "This host's name does not resolve to loopback, so Slurm would listen on the network."


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class PrivateSlurm:
    def __init__(self, accounting, array_size=4, grace=True):
        """With no `grace`, a preempted job ends at once, and gets its time limit's signal too."""
        self.accounting, self.array_size, self.grace = accounting, array_size, grace
        self.daemons = {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))  # Socket paths are short.
        self.folder.chmod(0o755)
        self.env = {**os.environ, "SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": _PATH}
        self.ports = dict(zip(["ctld", "node", "dbd", "sql"], free_ports(4), strict=True))
        try:
            self._configure()
            self._start_munge()
            if self.accounting:
                self._start_accounting()
            self._start("slurmctld", "-D")
            self._start("slurmd", "-D", "-N", "localhost")
            wait_for(lambda: "idle" in self.run("sinfo", "-h", "-o", "%t", check=False))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for name in reversed(list(self.daemons)):
            self.stop(name)
        shutil.rmtree(self.folder)

    @contextmanager
    def in_use(self):
        with mock.patch.dict(os.environ, SLURM_CONF=self.env["SLURM_CONF"]):
            try:
                yield
            finally:
                self.run("scontrol", "update", "PartitionName=main", "State=UP")
                self.run("scancel", "--user", getpass.getuser())
                self.drain()

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def tasks(self, *states):
        only = [f"--states={','.join(states)}"] if states else []
        return self.run("squeue", "-h", "-r", "-o", "%i", *only).split()

    def drain(self, seconds=400):
        wait_for(lambda: time.sleep(0.3) or not self.tasks(), seconds)

    def hold(self, held=True):
        """Keep new jobs pending."""
        self.run("scontrol", "update", "PartitionName=main", f"State={'DOWN' if held else 'UP'}")

    def limit_submissions(self, most):
        limit = f"MaxSubmitJobs={most}"
        command = ["sacctmgr", "-i", "modify", "user", getpass.getuser(), "set", limit]
        wait_for(lambda: not subprocess.run(command, env=self.env, capture_output=True).returncode)
        wait_for(lambda: limit in self.run("scontrol", "show", "assoc_mgr"))

    def preempt(self):
        self.run("sbatch", "--partition=urgent", "-c", "4", "--output=/dev/null", "--wrap=true")

    def stop(self, name):
        daemon = self.daemons.pop(name)
        daemon.terminate()
        try:
            daemon.wait(20)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()

    def start_controller(self):
        self._start("slurmctld", "-D")
        wait_for(lambda: "UP" in self.run("scontrol", "ping", check=False))

    @contextmanager
    def second_cluster(self):
        """Give the path of its configuration. It shares the accounting, and starts no job."""
        text, at = (self.folder / "slurm.conf").read_text(), self.folder
        for old, new in {
            "ClusterName=private": "ClusterName=other",
            f"SlurmctldPort={self.ports['ctld']}": f"SlurmctldPort={free_ports(1)[0]}",
            f"{at}/state": f"{at}/other_state",
            "slurmctld.pid": "other.pid",
            "State=UP": "State=DOWN",
        }.items():
            text = text.replace(old, new)
        (at / "other.conf").write_text(text)
        self._start("other", "-D", "-f", at / "other.conf", program="slurmctld")
        try:
            wait_for(lambda: "UP" in self.run("scontrol", "-M", "other", "ping", check=False))
            yield str(at / "other.conf")
        finally:
            self.stop("other")

    def _start(self, name, *arguments, program=None):
        command = [program or name, *map(str, arguments)]
        with (self.folder / f"{name}.out").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                command, env=self.env, stdout=log, stderr=log, cwd=self.folder
            )

    def _write(self, name, **settings):
        (self.folder / name).write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

    def _configure(self):
        at = self.folder
        for gpu in range(2):  # Slurm wants device files. These are copies of /dev/null.
            os.mknod(at / f"gpu{gpu}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        self._write("gres.conf", Name=f"gpu File={at}/gpu[0-1]")
        accounting = {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": self.ports["dbd"],
            "AccountingStoragePass": at / "munge.sock",
            "AccountingStorageEnforce": "limits",
        }
        self._write(
            "slurm.conf",
            ClusterName="private",
            SlurmctldHost="localhost(127.0.0.1)",
            SlurmctldPort=self.ports["ctld"],
            SlurmdPort=self.ports["node"],
            CommunicationParameters="NoCtldInAddrAny,NoInAddrAny",
            AuthInfo=f"socket={at}/munge.sock,cred_expire=5",
            StateSaveLocation=at / "state",
            SlurmdSpoolDir=at / "spool",
            SlurmctldPidFile=at / "slurmctld.pid",
            SlurmdPidFile=at / "slurmd.pid",
            ProctrackType="proctrack/pgid",
            KillWait=2,
            MessageTimeout=5,
            MailProg="/bin/true",
            ReturnToService=2,
            SelectType="select/cons_tres",
            SelectTypeParameters="CR_CPU",
            SlurmdParameters="config_overrides",
            SchedulerParameters="batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1",
            MaxArraySize=self.array_size,
            MaxJobCount=100_000,
            GresTypes="gpu",
            JobRequeue=0,
            PreemptType="preempt/partition_prio",
            PreemptMode="REQUEUE",
            **({} if self.grace else {"SlurmctldParameters": "preempt_send_user_signal"}),
            **(accounting if self.accounting else {}),
            NodeName="localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:2",
            PartitionName=f"main Nodes=localhost Default=YES GraceTime={300 * self.grace} "
            "State=UP\n"
            "PartitionName=urgent Nodes=localhost PriorityTier=2 State=UP",
        )

    def _start_munge(self):
        key = self.folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start(
            "munged", "-F", f"--socket={self.folder}/munge.sock", "--origin=127.0.0.1", *files
        )
        wait_for((self.folder / "munge.sock").exists)

    def _start_accounting(self):
        at, password = self.folder, os.urandom(8).hex()
        common = ["--no-defaults", f"--datadir={at}/sql", "--user=root"]
        self.run("mariadb-install-db", *common, "--skip-test-db")
        (at / "init.sql").write_text(
            f"CREATE USER 'slurm'@'127.0.0.1' IDENTIFIED BY '{password}';\n"
            "GRANT ALL ON slurm_acct_db.* TO 'slurm'@'127.0.0.1';\n"
        )
        self._start(
            *("mariadbd", *common, "--bind-address=127.0.0.1", f"--port={self.ports['sql']}"),
            *(f"--socket={at}/sql.sock", f"--init-file={at}/init.sql", "--skip-name-resolve"),
        )
        wait_for(lambda: "ready for connections" in (at / "mariadbd.out").read_text())
        self._write(
            "slurmdbd.conf",
            AuthInfo=f"socket={at}/munge.sock",
            DbdHost="localhost",
            DbdAddr="127.0.0.1",
            DbdPort=self.ports["dbd"],
            CommunicationParameters="NoInAddrAny",
            PidFile=at / "slurmdbd.pid",
            StorageType="accounting_storage/mysql",
            StorageHost="127.0.0.1",
            StoragePort=self.ports["sql"],
            StorageUser="slurm",
            StoragePass=password,
        )
        (at / "slurmdbd.conf").chmod(0o600)
        self._start("slurmdbd", "-D")
        wait_for(lambda: _listens(self.ports["dbd"]))
