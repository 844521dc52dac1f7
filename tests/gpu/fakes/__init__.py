"""A machine with NVIDIA cards, for processes that run on torch's CPU build. Broken rules are logged.

`cards.py` has the streams and the memory, `driver.py` is libcuda, `runtime.py` torch's CUDA half, and
`nccl.py` its NCCL. Each rule says where it comes from. Nothing here says anything about speed.
"""

import json
import os
import sys
from pathlib import Path

_HERE = Path(__file__).parent
# A `plant` with which NCCL's groups bind a card and connect as they are made.
TORCH_2_16 = "from tests.gpu.fakes import nccl; nccl.as_in_torch_2_16()"


class Machine:
    """Give `environment` to a process. `plant` is code that each of its processes runs once it has torch."""

    def __init__(self, folder, cards, peer_access=True, plant=""):
        self._log = folder / "log"
        self._log.touch()
        (folder / "machine.json").write_text(
            json.dumps({"cards": cards, "peer_access": peer_access, "plant": plant})
        )
        (folder / "nvidia-smi").write_text(
            "#!/bin/sh\n" + "".join(f"echo GPU-{card}\n" for card in range(cards))
        )
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "torch-2.13.0.dist-info").mkdir()
        (folder / "torch-2.13.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
        self.environment = {
            "FAKE_CUDA": str(folder),
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(cards))),
            "PATH": os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, [folder, _HERE / "site", _HERE.parents[2]])),
        }

    def seen(self, kind):
        """What its processes have logged as this kind, such as "fault"."""
        lines = map(json.loads, self._log.read_text().splitlines())
        return [value for name, value in lines if name == kind]
