"""Hosts on one machine: each has its own network namespace, name and /etc/hosts, and a link to one switch.

All lie within a user namespace of their own, so they need no privileges, and reach nothing but each other.
"""

import shutil
import subprocess
from contextlib import ExitStack

import pytest


class Hosts:
    """They are called node01, node02 and so on. As on Debian, each resolves its own name to 127.0.1.1."""

    def __init__(self, folder, count):
        if missing := [tool for tool in ("unshare", "nsenter", "ip", "mount", "hostname") if not shutil.which(tool)]:
            pytest.skip(f"needs {missing[0]}")
        self.names = [f"node{n:02}" for n in range(1, count + 1)]
        with ExitStack() as self._stack:
            self._switch = self._namespaces([], "--map-root-user", "--net")
            self._set_up(self._switch, "ip link add name switch type bridge; ip link set switch up")
            self.enter = [self._host(n, folder / f"hosts-{n}") for n in range(count)]  # each is a prefix for commands
            self._stack = self._stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def link(self, host, state):
        """With "down", packets are lost without a word, as when a cable fails beyond the switch."""
        subprocess.run([*self._switch, "ip", "link", "set", f"port{host}", state], check=True, timeout=30)

    def _host(self, n, table):
        lines = [f"{'127.0.1.1' if m == n else f'10.0.0.{m + 1}'} {name}\n" for m, name in enumerate(self.names)]
        table.write_text("127.0.0.1 localhost\n" + "".join(lines))
        enter, port = self._namespaces(self._switch, "--net", "--uts", "--mount"), f"port{n}"
        pid = enter[enter.index("--target") + 1]
        self._set_up(self._switch, f"ip link add name {port} type veth peer name net0 netns {pid}")
        self._set_up(self._switch, f"ip link set {port} master switch up")
        self._set_up(enter, f"ip link set lo up; ip address add 10.0.0.{n + 1}/24 dev net0; ip link set net0 up")
        self._set_up(enter, f"hostname {self.names[n]}; mount --bind '{table}' /etc/hosts")
        return enter

    def _namespaces(self, within, *kinds):
        """They last as long as a process that waits for its input to close."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*within, "unshare", *kinds, "sh", "-c", "echo; cat"]
        holder = self._stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            pytest.skip(f"this machine refuses to create namespaces: {holder.stderr.read().strip()}")
        kinds = [kind for kind in kinds if kind != "--map-root-user"]
        return ["nsenter", "--target", str(holder.pid), "--user", "--preserve-credentials", "--wd=.", *kinds]

    def _set_up(self, enter, script):
        done = subprocess.run([*enter, "sh", "-ec", script], capture_output=True, text=True, timeout=30)
        if done.returncode:
            pytest.skip(f"this machine refuses `{script}` in a namespace: {done.stderr.strip()}")


def srun_variables(tasks, hosts="localhost", job=4711):
    """What srun gives each task, where host n has tasks[n] of them."""
    places = [(host, local) for host, count in enumerate(tasks) for local in range(count)]
    shared = {"JOB_ID": job, "STEP_ID": 0, "NTASKS": len(places), "STEP_NUM_TASKS": len(places), "STEP_NODELIST": hosts}
    own = [shared | {"PROCID": rank, "NODEID": host, "LOCALID": local} for rank, (host, local) in enumerate(places)]
    return [{f"SLURM_{name}": str(x) for name, x in each.items()} for each in own]
