"""Checks the imports between the Rust files of src/.

Usage: check_imports.py [PROJECT]. It prints each violation of these rules, and then exits with 1:

- Imports point down LAYERS, never up, and every folder of src/ is a layer.
- No files import each other in a circle. Code under `#[cfg(test)]` is exempt.
- Request handlers name nothing that opens a dataset without an authorized `Target`.

A file depends on the files that define the items it names. Neither `mod x;` nor `pub use` is a
dependency, but using a re-exported item is. The check reads tokens and knows no types, so it does
not see method calls, nor a function that came by a glob or a re-export and is only passed on.
"""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

CRATE_ROOTS = "main/lib"
SINGLE_FILES = "the single files of src/"
# Top to bottom.
LAYERS = (
    CRATE_ROOTS,
    "cli",
    "http",
    "context",
    "maintenance",
    "data",
    "catalog",
    "partition",
    "query",
    "dataset",
    "sql",
    "vending",
    "auth",
    "manifest",
    "storage",
    SINGLE_FILES,
)
# The only file whose test-only code may import from any layer.
FUZZER = Path("src/fuzz.rs")

HANDLER_LAYERS = ("http", "context")
# Ways to a dataset that skip authorization.
FORBIDDEN_IN_HANDLERS = (
    "DatasetStore",
    "DatasetCache",
    "system_target",
    "whole_target",
    "plain_handle",
    "partition_handle",
    "all_handles",
    "LanceAccess",
    "Storage::open",
    "Storage::at",
)

TOKEN = re.compile(
    r"""
      (?P<ignored> \s+ | //[^\n]* )
    | (?P<comment> /\* )
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)     # raw string
    | [bc]?"(?:\\.|[^"\\])*"                    # string
    | b?'(?:\\.[^']*|[^'\\])'                   # character
    | '\w+                                      # lifetime
    | (?:r\#)?\w+ | :: | \.\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
COMMENT_DELIMITER = re.compile(r"/\*|\*/")
OPENING = ("(", "[", "{")
CLOSING = (")", "]", "}")
DEFINING_KEYWORDS = ("const", "enum", "fn", "static", "struct", "trait", "type", "union")

RustPath = tuple[str, ...]


class Token(NamedTuple):
    text: str
    line: int


@dataclass(frozen=True)
class Mention:
    """A path as it is written in a `use` or in code."""

    path: RustPath
    line: int
    test_only: bool


@dataclass(eq=False)
class Module:
    """A file, or a `mod x { }` in one. Paths of files are relative to the project."""

    file: Path
    layer: str | None
    parent: Module | None
    test_only: bool
    children: dict[str, Module] = field(default_factory=dict)
    definitions: set[str] = field(default_factory=set)
    imports: dict[str, list[RustPath]] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)

    def root(self) -> Module:
        return self.parent.root() if self.parent else self

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class Item(NamedTuple):
    """Anything but a module. `defined_in` is None for an item of another crate."""

    defined_in: Module | None


def tokenize(source: str) -> list[Token]:
    """Drops comments. A string stays one token with its quotes, so it is never taken for a name."""
    tokens = []
    position = 0
    line = 1
    while match := TOKEN.match(source, position):
        end = match.end()
        if match["comment"]:
            end = end_of_block_comment(source, position)
        elif not match["ignored"]:
            tokens.append(Token(match[0].removeprefix("r#"), line))
        line += source.count("\n", position, end)
        position = end
    return tokens


def end_of_block_comment(source: str, start: int) -> int:
    depth = 0
    for delimiter in COMMENT_DELIMITER.finditer(source, start):
        depth += 1 if delimiter[0] == "/*" else -1
        if depth == 0:
            return delimiter.end()
    return len(source)


def layer_of(file: Path, parent: Module) -> str | None:
    """None in a folder that is no layer. A file outside src/ has the layer that includes it."""
    if file.parts[0] != "src":
        return parent.layer
    name = file.parts[1].removesuffix(".rs")
    if name in LAYERS:
        return name
    return SINGLE_FILES if len(file.parts) == 2 else None


class Parser:
    """Reads one file into modules, and the files that its `mod x;` lines name."""

    def __init__(self, project: Path, file: Path) -> None:
        self.project = project
        self.tokens = tokenize((project / file).read_text(encoding="utf-8"))

    def text(self, at: int) -> str:
        return self.tokens[at].text if 0 <= at < len(self.tokens) else ""

    def after(self, at: int) -> int:
        """The position after this token, or after the whole bracketed group that it opens."""
        depth = 0
        for position in range(at, len(self.tokens)):
            depth += (self.text(position) in OPENING) - (self.text(position) in CLOSING)
            if depth <= 0:
                return position + 1
        return len(self.tokens)

    def end_of_item(self, at: int) -> int:
        """The end of the item, field or statement that an attribute applies to."""
        terminators = {";", ",", "{"}
        while (text := self.text(at)) and text not in CLOSING:
            if text in terminators:
                return self.after(at)
            if text in (*DEFINING_KEYWORDS, "impl", "let"):
                # From here on, a comma separates generic parameters.
                terminators.discard(",")
            at = self.after(at)
        return at

    def read(self, module: Module, folder: Path, start: int = 0) -> None:
        """Reads a module's body. `folder` holds the files of its children."""
        depth = 0
        test_code_ends = 0
        variant_depths: list[int] = []
        in_enum_header = False
        path_attribute = None
        public_item = None
        at = start
        while (text := self.text(at)) and depth >= 0:
            test_only = module.test_only or at < test_code_ends
            following = self.text(at + 1)
            next_at = at + 1
            if text == "#":
                inner = following == "!"
                bracket = at + 1 + inner
                attribute = "".join(t.text for t in self.tokens[bracket : self.after(bracket)])
                if re.match(r"\[cfg\((all\((\w+,)*)?test[,)]", attribute):
                    module.test_only |= inner
                    test_code_ends = max(test_code_ends, self.end_of_item(bracket))
                elif match := re.fullmatch(r'\[path="(.*)"\]', attribute):
                    path_attribute = match[1]
            elif text == "pub":
                # `pub(in crate::a)` names a module without depending on it.
                if following == "(" and (self.text(at + 2) == "in" or self.text(at + 3) == ")"):
                    next_at = self.after(at + 1)
                public_item = next_at
            elif text == "use" and following != "<":
                next_at = self.read_use(module, at + 1, (), at == public_item, test_only)
            elif text == "mod":
                self.read_child(module, folder, at + 1, path_attribute, test_only)
                path_attribute = None
                next_at = self.after(at + 2)
            elif text == "macro_rules":
                module.definitions.add(self.text(at + 2))
                next_at = at + 3
            elif text in DEFINING_KEYWORDS and following not in DEFINING_KEYWORDS:
                if following.isidentifier() and self.text(at - 1) != "*":
                    if depth == 0:
                        module.definitions.add(following)
                    in_enum_header = text == "enum"
                    next_at = at + 2
            elif text in OPENING:
                depth += 1
                if in_enum_header and text == "{":
                    variant_depths.append(depth)
                    in_enum_header = False
            elif text in CLOSING:
                if depth in variant_depths:
                    variant_depths.pop()
                depth -= 1
            elif text.isidentifier() and depth not in variant_depths:
                next_at = self.read_path(module, at, test_only)
            at = next_at

    def read_child(
        self, parent: Module, folder: Path, at: int, path_attribute: str | None, test_only: bool
    ) -> None:
        name = self.text(at)
        if self.text(at + 1) == "{":
            child = parent.children[name] = Module(parent.file, parent.layer, parent, test_only)
            self.read(child, folder / name, at + 2)
            return
        if path_attribute:
            is_inline = parent.parent is not None and parent.parent.file == parent.file
            base = folder if is_inline else parent.file.parent
            file = (self.project / base / path_attribute).resolve().relative_to(self.project)
            child_folder = file.parent
        else:
            child_folder = folder / name
            file = folder / f"{name}.rs"
            if not (self.project / file).exists():
                file = child_folder / "mod.rs"
        if not (self.project / file).exists():
            sys.exit(f"{parent.file}:{self.tokens[at].line}: module {name} has no file")
        child = parent.children[name] = Module(file, layer_of(file, parent), parent, test_only)
        Parser(self.project, file).read(child, child_folder)

    def read_use(
        self, module: Module, at: int, path: RustPath, is_reexport: bool, test_only: bool
    ) -> int:
        """Reads the `use` tree that continues `path`, and returns the position after it."""
        line = self.tokens[at].line
        while (text := self.text(at)) not in ("", "{", "*", ",", "}", ";", "as"):
            # A leading `::` is kept. No module has that name, so the path leads out of the crate.
            if not path or text not in ("::", "self"):
                path += (text,)
            at += 1
        if text == "{":
            at += 1
            while self.text(at) not in ("}", ";", ""):
                at = self.read_use(module, at, path, is_reexport, test_only)
                at += self.text(at) == ","
            return at + 1
        if text == "*":
            module.globs.append(path)
            at += 1
        elif text == "as":
            module.imports.setdefault(self.text(at + 1), []).append(path)
            at += 2
        else:
            module.imports.setdefault(path[-1], []).append(path)
        if not is_reexport:
            module.mentions.append(Mention(path, line, test_only))
        return at

    def read_path(self, module: Module, start: int, test_only: bool) -> int:
        """Reads a name or a path in code, and returns the position after it."""
        path = [self.text(start)]
        at = start + 1
        while self.text(at) == "::" and self.text(at + 1).isidentifier():
            path.append(self.text(at + 1))
            at += 2
        is_member = self.text(start - 1) in (".", "::")
        is_variable = len(path) == 1 and path[0].islower() and self.text(at) not in ("(", "!", "::")
        if not is_member and not is_variable:
            module.mentions.append(Mention(tuple(path), self.tokens[start].line, test_only))
        return at


# The look-ups under way. Globs and re-exports can refer to each other without end.
Pending = frozenset[tuple[Module, str]]


def look_up(module: Module, name: str, pending: Pending) -> list[Module | Item]:
    """What a name means in a module. A module and a function can share one name."""
    found: list[Module | Item] = []
    if name in module.children:
        found.append(module.children[name])
    if name in module.definitions:
        return [*found, Item(module)]
    if (module, name) in pending:
        return found
    pending |= {(module, name)}
    for path in module.imports.get(name, []):
        found += resolve(module, path, pending)
    if not found:
        for glob in module.globs:
            for source in resolve(module, glob, pending):
                if isinstance(source, Module):
                    found += look_up(source, name, pending)
    return found


def resolve(module: Module, path: RustPath, pending: Pending = frozenset()) -> list[Module | Item]:
    """Follows a path through imports and re-exports. `Type::member` resolves to the type."""
    found: list[Module | Item] = [module]
    for index, name in enumerate(path):
        scope = next((each for each in found if isinstance(each, Module)), None)
        if scope is None:
            break
        if name == "crate":
            found = [scope.root()]
        elif name == "super":
            found = [scope.parent or scope]
        elif name != "self":
            # An unknown name is another crate if it comes first. Otherwise a macro defines it.
            found = look_up(scope, name, pending) or [Item(scope if index else None)]
    return found


def defining_modules(module: Module, path: RustPath) -> list[Module]:
    found = resolve(module, path)
    return [each.defined_in for each in found if isinstance(each, Item) and each.defined_in]


def modules_on_the_way(module: Module, path: RustPath) -> list[Module]:
    """The modules that a path names, but for the crate's root, where any path may start."""
    found = (each for end in range(len(path)) for each in resolve(module, path[: end + 1]))
    return [each for each in found if isinstance(each, Module) and each.parent]


def unknown_folders(project: Path) -> Iterator[str]:
    for folder in sorted((project / "src").iterdir()):
        if folder.is_dir() and folder.name not in LAYERS and any(folder.rglob("*.rs")):
            yield f"src/{folder.name}/: folder in no layer; move its files, or add it to LAYERS"


def upward_imports(modules: list[Module]) -> Iterator[str]:
    reported = set()
    for module in modules:
        if module.layer is None:
            continue
        higher = LAYERS[: LAYERS.index(module.layer)]
        for mention in module.mentions:
            if mention.test_only and module.file == FUZZER:
                continue
            targets = defining_modules(module, mention.path)
            targets += modules_on_the_way(module, mention.path)
            target = next((each for each in targets if each.layer in higher), None)
            name = mention.path[-1]
            if target and (module.file, target.file, name) not in reported:
                reported.add((module.file, target.file, name))
                yield (
                    f"{module.file}:{mention.line}: upward import from {module.layer} to "
                    f"{target.layer}: {'::'.join(mention.path)} ({target.file})"
                )


# For each file, the files that it depends on, and the mentions that make it so.
Graph = dict[Path, dict[Path, list[Mention]]]


def dependency_graph(modules: list[Module]) -> Graph:
    graph: Graph = {module.file: {} for module in modules}
    for module in modules:
        for mention in module.mentions:
            if mention.test_only:
                continue
            for target in defining_modules(module, mention.path):
                if target.file != module.file and not target.test_only:
                    graph[module.file].setdefault(target.file, []).append(mention)
    return graph


def shortest_circle(graph: Graph, start: Path) -> list[Path]:
    """The files from `start` back to `start`, or an empty list."""
    routes = deque([[start]])
    seen = {start}
    while routes:
        route = routes.popleft()
        for file in graph[route[-1]]:
            if file == start:
                return [*route, start]
            if file not in seen:
                seen.add(file)
                routes.append([*route, file])
    return []


def circles(modules: list[Module]) -> Iterator[str]:
    """Shortest first. No dependency is shown twice, so mending a circle can reveal a longer one."""
    graph = dependency_graph(modules)
    suspects = sorted(graph)
    while found := [circle for file in suspects if (circle := shortest_circle(graph, file))]:
        suspects = [circle[0] for circle in found]
        circle = min(found, key=len)
        lines = [f"circle of {len(circle) - 1} files:"]
        for source, target in pairwise(circle):
            mentions = graph[source].pop(target)
            names = ", ".join(sorted({"::".join(mention.path) for mention in mentions})[:4])
            lines.append(f"  {source}:{mentions[0].line} imports {target} ({names})")
        yield "\n".join(lines)


def unauthorized_access(project: Path, modules: list[Module]) -> Iterator[str]:
    for file in sorted({module.file for module in modules if module.layer in HANDLER_LAYERS}):
        tokens = Parser(project, file).tokens
        for at, token in enumerate(tokens):
            with_member = "".join(each.text for each in tokens[at : at + 3])
            for name in (token.text, with_member):
                if name in FORBIDDEN_IN_HANDLERS:
                    yield (
                        f"{file}:{token.line}: a handler names {name}; "
                        "reach datasets through an authorized Target"
                    )
                    break


def violations(project: Path) -> list[str]:
    modules: list[Module] = []
    for file in (Path("src/lib.rs"), Path("src/main.rs")):
        if (project / file).exists():
            root = Module(file, CRATE_ROOTS, parent=None, test_only=False)
            Parser(project, file).read(root, file.parent)
            modules += root.walk()
    if not modules:
        sys.exit(f"{project} has neither src/lib.rs nor src/main.rs")
    return [
        *unknown_folders(project),
        *upward_imports(modules),
        *circles(modules),
        *unauthorized_access(project, modules),
    ]


def main() -> None:
    project = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    found = violations(project.resolve())
    if found:
        print("\n".join(found))
        sys.exit(f"violations of the import rules: {len(found)}")


if __name__ == "__main__":
    main()
