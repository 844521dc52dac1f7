"""The coding agents that `make test-agents` installs: how each is started, and what its tools are called."""

import contextlib
import dataclasses
import os
import platform
import re
import signal
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / "build/agents"
_PLATFORM = "linux-" + {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), "")
# The folders of programs come before `.bin`, where skipped install scripts leave placeholders.
_FOLDERS = [
    f"node-{_PLATFORM}/bin",
    f"opencode-{_PLATFORM}/bin",
    f"@anthropic-ai/claude-code-{_PLATFORM}",
    ".bin",
]
_PATH = [*(str(INSTALLED / "node_modules" / folder) for folder in _FOLDERS), "/usr/bin", "/bin"]

# Agents look for each other's sessions, by sockets in /tmp and /run and among the processes. So each has
# those to itself, but for the two folders that it is given first.
_APART = """
exec 3<"$1" 4<"$2"
mount -t tmpfs tmp /tmp
mount -t tmpfs run /run
mkdir -p "$1" "$2"
mount --no-canonicalize --bind /proc/self/fd/3 "$1"
mount --no-canonicalize --bind /proc/self/fd/4 "$2"
exec 3<&- 4<&-
cd "$PWD"
shift 2
"$@"
"""
_UNSHARE = [
    "unshare",
    "--mount",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "sh",
    "-ec",
    _APART,
    "sh",
]


def call(name, **arguments):
    """Returns a tool call as Qwen3.6 writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _patch(path, old, new):
    return f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{old}\n+{new}\n*** End Patch"


@dataclasses.dataclass
class Agent:
    title: str  # of its section in docs/agents.md
    command: str
    resume: str  # what follows the command to continue the last conversation
    read: Callable  # (path): the call that reads a file
    edit: Callable  # (path, old, new): the call that replaces a line
    other: str  # a call of the agent's most unusual kind of tool

    def set_up(self, home):
        """Writes the files, and runs the commands, of the agent's section of the manual."""
        section = (ROOT / "docs/agents.md").read_text().split(f"\n### {self.title}\n")[1].split("\n#")[0]
        for name, text in re.findall(r"`~/(\S+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        for commands in re.findall(r"```sh\n(.*?)```", section, re.DOTALL):
            _run(["bash", "-eo", "pipefail", "-c", commands], home, home)

    def ask(self, home, folder, task, *, resume=False):
        """Returns the agent's answer."""
        return _run([*self.command.split(), *(self.resume.split() if resume else []), task], home, folder)


def _run(command, home, folder):
    """Returns what a command prints, and ends whatever it leaves running."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "agents call outside hosts"
    (home / "tmp").mkdir(exist_ok=True)  # Codex refuses a home within the temporary folder
    env = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "PATH": ":".join(_PATH)}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    apart = [*_UNSHARE, home.parent, INSTALLED, *command]
    with subprocess.Popen(
        apart, cwd=folder, env=env, text=True, start_new_session=True, **streams
    ) as process:
        try:
            printed, log = process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, printed + log
    return printed


AGENTS = {
    "codex": Agent(
        "Codex",
        "codex exec --skip-git-repo-check --sandbox workspace-write",
        "resume --last",
        lambda path: call("exec_command", cmd=f"cat {path.name}"),
        lambda path, old, new: call("apply_patch", input=_patch(path, old, new)),
        call("goals__get_goal"),
    ),
    "claude": Agent(
        "Claude Code",
        "claude --print --permission-mode acceptEdits",
        "--continue",
        lambda path: call("Read", file_path=path),
        lambda path, old, new: call("Edit", file_path=path, old_string=old, new_string=new),
        call("ToolSearch", query="select:NotebookEdit", max_results=1),
    ),
    "opencode": Agent(
        "opencode",
        "opencode run",
        "--continue",
        lambda path: call("read", filePath=path),
        lambda path, old, new: call("edit", filePath=path, oldString=old, newString=new),
        call("todowrite", todos='[{"content": "Fix the shape", "status": "pending", "priority": "high"}]'),
    ),
    "qwen": Agent(
        "Qwen Code",
        "qwen --approval-mode auto-edit",
        "--continue",
        lambda path: call("read_file", file_path=path),
        lambda path, old, new: call("edit", file_path=path, old_string=old, new_string=new),
        call("list_agents"),
    ),
}
