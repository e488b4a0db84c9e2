"""`bladenet.audit_folder`."""

from os import PathLike
from pathlib import Path

from bladenet.api.plugin_names import extract_plugins
from bladenet.audit.node import audit_node
from bladenet.audit.report import AuditReport
from bladenet.audit.run import audit_run
from bladenet.errors import BadInput
from bladenet.node.node_directory import NodeDirectory
from bladenet.storage.run_directory import RunDirectory


def audit_folder(
    path: str | PathLike[str], *, rpc: str | None = None, defence: object = None
) -> AuditReport:
    """Replay the blocks and payouts of the run or node at `path`, and return the report.

    The audit passes if the report has no `findings`. A run needs `rpc` again if its chain was a
    URL, and its `defence` if that was a custom one.
    """
    if (node := NodeDirectory(Path(path))).exists():
        if rpc:
            raise BadInput("a node's chain is the one in its node.toml, so it takes no --rpc")
        return audit_node(node)
    run = RunDirectory(Path(path))
    if not rpc and run.is_remote():
        raise BadInput(f"{run.path} used a chain by URL, which is never stored; give --rpc URL")
    return audit_run(run, extract_plugins({"defence": defence})[1], rpc)
