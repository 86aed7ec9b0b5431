"""The manual, held against the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.server import binary

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def test_the_example_of_a_partitioned_namespace_runs(serve, directory):
    admin = serve(directory).admin
    page = (PROJECT / "docs/selectors.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    path = f"{Path(binary()).resolve().parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PENNON_URL": admin.url, "PENNON_ADMIN_KEY": admin.key}
    printed = subprocess.check_output([sys.executable, "-c", examples], env=env, text=True)
    assert printed == "Refunds take five days\n"


def test_every_flag_is_documented():
    usage = subprocess.check_output([binary(), "serve", "--help"], text=True)
    flags = set(re.findall(r"^\s+(--[a-z-]+)", usage, re.MULTILINE))
    assert len(flags) > 20
    page = "".join((PROJECT / f"docs/{name}.md").read_text() for name in ["configuration", "jobs"])
    assert {flag for flag in flags if f"`{flag}" not in page} == set()


def test_every_operation_is_documented(admin):
    paths = admin.call("GET", "/openapi.json")["paths"]
    spec = [item for path, item in paths.items() if re.match("/v1/(?!auth)", path)]
    names = {operation["operationId"] for item in spec for operation in item.values()}
    assert len(names) >= 54
    words = set(re.findall(r"\w+", (PROJECT / "docs/operations.md").read_text()))
    assert names - words == set()


def test_every_link_leads_to_a_file():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
