import re
import subprocess
import sys
from pathlib import Path

import patchfold


def test_new_process_registers_every_declared_kind():
    sources = "".join(path.read_text("utf-8") for path in Path(patchfold.__file__).parent.rglob("*.py"))
    declared_kinds = re.findall(r'class \w+\(.*kind="(.*)"\)', sources)
    script = (
        "from patchfold.landmark.model import Model\n"
        "print(*(cls.kind for cls in (Model, *Model.nested_types)))"
    )
    registered_kinds = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.split()
    assert len(declared_kinds) > 20
    assert sorted(registered_kinds) == sorted(set(declared_kinds)) == sorted(declared_kinds)
