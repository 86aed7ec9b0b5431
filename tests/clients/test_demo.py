import subprocess
import sys

from support import process
from support.server import binary


def test_the_demo_searches_as_one_tenant_and_is_refused_on_the_other():
    demo = subprocess.run(
        [sys.executable, process.REPOSITORY / "examples/demo.py"],
        env=process.environment({"PENNON_BIN": str(binary())}),
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "acme  Invoices go out" in demo.stdout
    assert "acme  Refunds take five days" in demo.stdout
    assert "secret discount" not in demo.stdout
    assert demo.stdout.count("refused (403") == 4
    assert '"audit"' not in demo.stderr
