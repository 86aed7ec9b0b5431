"""scripts/check_imports.py, on small generated crates."""

import subprocess
import sys

import pytest

from support.process import REPOSITORY

CLEAN = {
    "src/main.rs": "fn main() { pennon::run() }",
    "src/lib.rs": """
        mod catalog; mod context; mod error; mod http; mod storage;
        #[cfg(test)] mod fuzz;
        pub use http::run;
    """,
    "src/error.rs": "pub struct Error;",
    "src/fuzz.rs": "",
    "src/context/mod.rs": "",
    "src/http/mod.rs": "use crate::catalog::Target; pub struct Call; pub fn run() {}",
    "src/catalog/mod.rs": """
        mod names; mod target;
        pub use names::Name;
        pub(crate) use self::target::*;
        pub struct Catalog;
    """,
    "src/catalog/names.rs": "use crate::{error::Error, storage}; pub struct Name;",
    "src/catalog/target.rs": "use super::{Catalog, Name}; pub struct Target; pub fn open() {}",
    "src/storage/mod.rs": "use crate::error::Error; pub struct Storage;",
}


@pytest.fixture
def check(tmp_path):
    """Gives the report on CLEAN with some code added, which starts on line 2 of a short file."""

    def run(additions):
        for name in CLEAN | additions:
            file = tmp_path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{CLEAN.get(name, '')}\n{additions.get(name, '')}\n")
        command = [sys.executable, REPOSITORY / "scripts/check_imports.py", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == (1 if done.stdout else 0), done.stderr
        return done.stdout

    return run


def test_a_clean_crate_passes(check):
    assert check({}) == ""


@pytest.mark.parametrize(
    "code",
    [
        "use crate::http::Call;",
        "use crate::http::Call as Request;",
        "use crate::{error::{self}, http::{self as web, Call}};",
        "use crate::http::*;",
        "use super::http;",
        "fn f() { use crate::http::Call; }",
        "fn f(call: &'static crate::http::Call) {}",
        "fn f() { S { ..super::http::Call::new() } }",
        "fn f<'a>(c: &'a str) { ['\"', '\\'']; crate::run(); \"\"; }",
        "macro_rules! m { () => { $crate::http::run() } }",
        "#[cfg(test)] mod tests { use super::super::http::Call; }",
    ],
)
def test_an_upward_import_fails(check, code):
    report = check({"src/storage/mod.rs": code})
    assert "src/storage/mod.rs:2: upward import from storage to http" in report


def test_single_files_are_the_lowest_layer(check):
    assert "src/error.rs:2: upward import" in check({"src/error.rs": "use crate::storage;"})


def test_the_fuzzer_may_import_upward(check):
    assert check({"src/fuzz.rs": "use crate::http::Call;"}) == ""


@pytest.mark.parametrize(
    "code",
    [
        "/// See [`crate::http::Call`].",
        "/* a /* nested */ crate::http::Call */",
        'const S: &str = "\\" crate::http::Call";',
        'const S: &str = r#"" crate::http::Call ""#;',
        "use http::StatusCode; use ::http::Method;",
    ],
)
def test_comments_strings_and_other_crates_are_ignored(check, code):
    assert check({"src/storage/mod.rs": code}) == ""


def test_a_folder_in_no_layer_fails(check):
    assert "src/helpers/: folder in no layer" in check({"src/helpers/mod.rs": ""})


@pytest.mark.parametrize(
    "code",
    [
        "use super::target::Target;",
        "use crate::catalog::Target;",
        "use super::*; fn f(target: Target) {}",
        "use crate::catalog::{self as here}; fn f() { here::open() }",
        "#[cfg(test)] fn t<A, B>() {} use super::Target;",
        "#[cfg(not(test))] use super::Target;",
    ],
)
def test_a_circle_fails_and_names_the_defining_files(check, code):
    report = check({"src/catalog/names.rs": code})
    assert "circle of 2 files" in report
    assert "src/catalog/names.rs:2 imports src/catalog/target.rs" in report
    assert "src/catalog/target.rs:1 imports src/catalog/names.rs" in report


@pytest.mark.parametrize("code", ["fn f() { target::open() }", "fn f() -> Target {}"])
def test_a_parent_that_uses_its_child_depends_on_it(check, code):
    assert "src/catalog/mod.rs:7 imports src/catalog/target.rs" in check(
        {"src/catalog/mod.rs": code}
    )


def test_a_variant_field_or_method_is_not_the_item_of_that_name(check):
    code = "enum Kind { Target(u8) } fn f(open: u8) { Kind::Target(open).open() }"
    assert check({"src/catalog/mod.rs": code}) == ""


def test_a_longer_circle_through_a_migration_fails(check):
    report = check(
        {
            "src/catalog/names.rs": """
                #[path = "../../migrations/0001_first.rs"] mod first;
                fn migrate() { first::run() }
            """,
            "migrations/0001_first.rs": "use crate::catalog::Target; pub fn run() {}",
        }
    )
    assert "circle of 3 files" in report
    assert "migrations/0001_first.rs:2 imports src/catalog/target.rs" in report


@pytest.mark.parametrize(
    "code",
    [
        "#[cfg(test)] mod tests { use crate::catalog::Target; }",
        "#[cfg(test)] fn f<A, B>() { super::open() }",
        "#[cfg(test)] mod tests; #[cfg(test)] use tests::helper;",
    ],
)
def test_code_for_tests_may_close_a_circle(check, code):
    tests = "use crate::catalog::Target; pub fn helper() {}"
    assert check({"src/catalog/names.rs": code, "src/catalog/names/tests.rs": tests}) == ""


@pytest.mark.parametrize("file", ["src/http/mod.rs", "src/context/mod.rs"])
@pytest.mark.parametrize("name", ["DatasetStore", "system_target", "Storage::open"])
def test_a_handler_may_not_bypass_authorization(check, file, name):
    assert f"{file}:2: a handler names {name};" in check({file: f"fn f() {{ {name}() }}"})


def test_lower_layers_and_comments_may_name_what_handlers_may_not(check):
    additions = {
        "src/catalog/names.rs": "struct DatasetStore;",
        "src/http/mod.rs": "// all_handles",
    }
    assert check(additions) == ""
