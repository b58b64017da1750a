"""A private Slurm with several nodes, all on loopback, of which any can be made to die."""

import os
import shutil
import subprocess

from support.commands import wait_for
from support.slurm_cluster import PrivateSlurm, free_ports

# Each node has its own host name and its own processes, which all end with `unshare`.
_UNSHARE = ("unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_BOOT = 'mount --bind "$1" /etc/hosts && hostname "$2" && slurmd -D -N "$2"'


def why_no_nodes():
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        return "Slurm's nodes need namespaces, which `unshare` cannot make here."
    return None


class SlurmNodes(PrivateSlurm):
    """Each node has one CPU, and so runs one task."""

    def __init__(self, n_nodes):
        super().__init__(accounting=False)
        self.nodes = [f"n{number}" for number in range(n_nodes)]

    def __enter__(self):
        super().__enter__()
        try:
            wait_for(lambda: self.states() == dict.fromkeys(self.nodes, "idle"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def states(self):
        return dict(map(str.split, self.run("sinfo", "-h", "-N", "-o", "%N %t").splitlines()))

    def stop(self, name):
        """A node stops as if its power were cut: none of its processes has a last word."""
        if name in self.nodes:
            self.daemons[name].kill()
        super().stop(name)

    def _start(self, name, *arguments, program=None):
        if name != "slurmd":
            return super()._start(name, *arguments, program=program)
        hosts = self.folder / "hosts"
        names = ["localhost", os.uname().nodename, *self.nodes]
        hosts.write_text("".join(f"127.0.0.1 {name}\n" for name in names))
        for node in self.nodes:
            boot = ["sh", "-c", _BOOT, "sh", hosts, node]
            super()._start(node, *_UNSHARE[1:], *boot, program=_UNSHARE[0])

    def _write(self, name, **settings):
        if name == "gres.conf":
            return
        address = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=1 RealMemory=4000"
        ports = zip(self.nodes, free_ports(len(self.nodes)), strict=True)
        del settings["GresTypes"]
        settings.update(
            NodeName="\nNodeName=".join(f"{node} {address} Port={port}" for node, port in ports),
            PartitionName="main Nodes=ALL Default=YES State=UP",
            SlurmdSpoolDir=self.folder / "spool-%n",
            SlurmdPidFile=self.folder / "slurmd-%n.pid",
            SlurmdTimeout=15,
        )
        super()._write(name, **settings)
