"""Prints a compose file with a peer for each data file or folder. It needs only Python."""

import json
import sys
from pathlib import Path


def peer(name: str, data: Path, peers: int) -> dict[str, object]:
    """Each sees only its own data and its own key."""
    inside = f"/data/{data.name}".replace("$", "$$")  # Compose would take $ for a variable.
    mount = {"type": "bind", "source": str(data).replace("$", "$$"), "target": inside}
    return {
        "extends": {"file": "templates.yaml", "service": "peer"},
        "depends_on": {"chain": {"condition": "service_healthy"}},
        "environment": {"NAME": name, "DATA": inside, "PEERS": str(peers)},
        "volumes": [f"{name}:/state", mount | {"read_only": True}],
    }


paths = [Path(argument).resolve() for argument in sys.argv[1:]]
if len(paths) < 3 or not all(path.exists() for path in paths):
    sys.exit(f"usage: python {sys.argv[0]} DATA... (three or more files or folders that exist)")
services = {f"peer{n}": peer(f"peer{n}", path, len(paths)) for n, path in enumerate(paths, 1)}
print(json.dumps({"services": services, "volumes": {name: {} for name in services}}, indent=2))
