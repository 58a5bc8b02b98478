"""The installed tree, from `cmake --install` and from the Debian package."""

import re
import shlex

import pytest
from installing import ROOT, commands_in_help, library_folder, options_in_help, run

from harness.program import snapshot


def test_the_library_exports_the_headers_functions_and_nothing_else(either_prefix):
    headers = "".join(path.read_text() for path in (either_prefix / "include").rglob("*.h"))
    declared = re.findall(r"^TSR_API [^(;]*?(\w+)\(", headers, re.MULTILINE)
    symbols = run("nm", "-DPg", "--defined-only", library_folder(either_prefix) / "libtonsor.so")
    assert "tsr_convert" in declared
    assert sorted(line.split()[0] for line in symbols.splitlines()) == sorted(declared)


def test_the_library_is_versioned(either_prefix, tonsor):
    folder, version = library_folder(either_prefix), tonsor("--version").stdout.split()[1]
    assert re.search(r"SONAME +libtonsor\.so\.0\n", run("objdump", "-p", folder / "libtonsor.so"))
    assert (folder / "libtonsor.so.0").resolve() == folder / f"libtonsor.so.{version}"
    found = run("pkg-config", "--modversion", "tonsor", PKG_CONFIG_PATH=folder / "pkgconfig")
    assert found.strip() == version


def test_every_header_is_installed(either_prefix):
    assert snapshot(either_prefix / "include") == snapshot(ROOT / "include")


def test_nothing_leads_back_to_the_checkout(either_prefix, build):
    folder = library_folder(either_prefix)
    texts = [run("objdump", "-p", either_prefix / "bin/tonsor", folder / "libtonsor.so")]
    texts += [path.read_text() for path in [*folder.rglob("*.cmake"), *folder.rglob("*.pc")]]
    for text in texts:
        for place in (ROOT, build, "/opt/tonsor"):
            assert f"{place}/" not in text.replace(str(either_prefix), "")


def build_with_pkg_config(prefix, sources, out):
    pkgconfig = library_folder(prefix) / "pkgconfig"
    flags = run("pkg-config", "--cflags", "--libs", "tonsor", PKG_CONFIG_PATH=pkgconfig)
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("cc", *strict, sources / "outliers.c", "-o", out / "outliers", *shlex.split(flags))


def build_with_find_package(prefix, sources, out):
    run("cmake", "-S", sources, "-B", out, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert f"tonsor_DIR:PATH={prefix}/" in (out / "CMakeCache.txt").read_text()
    run("cmake", "--build", out)


@pytest.mark.parametrize("build_with", [build_with_pkg_config, build_with_find_package])
def test_the_example_builds_and_runs(either_prefix, build_with, llama, tmp_path):
    build_with(either_prefix, either_prefix / "share/doc/tonsor/examples", tmp_path)
    example, path = tmp_path / "outliers", {"LD_LIBRARY_PATH": library_folder(either_prefix)}

    lines = run(example, llama.save(tmp_path / "llama"), **path).splitlines()
    printed = {name: float(value) for value, name in map(str.split, lines)}
    largest = {name: max(map(abs, tensor.values)) for name, tensor in llama.tensors.items()}
    assert printed == pytest.approx(largest, rel=1e-5)
    assert "absent" in run(example, "./absent", status=2, **path)


def read_manual(prefix):
    return run("man", "--warnings=w", "tonsor", MANPATH=prefix / "share/man", MANWIDTH=80)


def test_man_shows_the_page_without_warnings(either_prefix):
    page = read_manual(either_prefix)
    assert page.startswith("TONSOR(1)")
    assert not re.search(r"^(troff|an\.tmac|man):", page, re.MULTILINE)


def test_the_man_page_has_every_command_option_and_example(prefix, tonsor):
    page = " ".join(read_manual(prefix).split())
    for command in commands_in_help(tonsor):
        examples = tonsor(command, "--help").stdout.split("Examples:\n")[1].split("\n\n")[0]
        for example in examples.splitlines():
            assert example.strip() in page
        for option, meaning in options_in_help(tonsor, command).items():
            assert re.search(rf"{option} (\S+ )?{re.escape(meaning)}", page)
