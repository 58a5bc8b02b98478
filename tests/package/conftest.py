"""Fixtures that install and pack the build which holds the program under test."""

import pytest
from installing import run

from harness.llama import Llama


@pytest.fixture(autouse=True)
def _outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def build(tonsor):
    run("cmake", "--build", tonsor.path.parent, "--target", "installable")
    return tonsor.path.parent


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    """What `cmake --install` put under DESTDIR, moved to where it was not meant to be."""
    folder = tmp_path_factory.mktemp("install")
    # This list is how a user removes a real installation.
    manifest, kept = build / "install_manifest.txt", build / "install_manifest.kept"
    if manifest.exists():
        manifest.rename(kept)
    try:
        run("cmake", "--install", build, "--prefix", "/opt/tonsor", DESTDIR=folder / "stage")
    finally:
        manifest.unlink(missing_ok=True)
        if kept.exists():
            kept.rename(manifest)
    return (folder / "stage/opt/tonsor").rename(folder / "moved")


@pytest.fixture(scope="session")
def deb(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", folder)
    (package,) = folder.glob("tonsor_*.deb")
    return package


@pytest.fixture(scope="session")
def deb_prefix(deb):
    run("dpkg-deb", "--extract", deb, deb.parent / "root")
    return deb.parent / "root/usr"


@pytest.fixture(params=["prefix", "deb_prefix"])
def either_prefix(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def llama():
    return Llama()
