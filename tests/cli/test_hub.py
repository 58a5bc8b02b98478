"""Hub names as sources, against a stand-in on loopback."""

import fcntl
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.gguf import small_llama
from harness.hub import (
    PROXY_VARIABLES,
    Hub,
    blob_name,
    drop_after,
    files_in,
    flip_a_bit,
    hang_up,
    ignore_range,
    reply,
    stall_after,
)
from harness.llama import Llama
from harness.program import codes

NAME, ENTRY = "acme/tiny", "models--acme--tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", *PROXY_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def files(folder):
    return files_in(folder) | {"README.md": b"A tiny model.\n", "merges.txt": b""}


@pytest.fixture
def commit(hub, files):
    return hub.publish(NAME, files)


@pytest.fixture
def entry():
    return Path(os.environ["HF_HOME"], "hub", ENTRY)


@pytest.fixture
def blob(entry, files):
    return entry / "blobs" / blob_name(WEIGHTS, files[WEIGHTS])


@pytest.fixture
def partial(blob):
    blob.parent.mkdir(parents=True)
    return blob.with_suffix(".incomplete")


@pytest.fixture
def nowhere():
    """An address of our own that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def certificate(hub, tmp_path, monkeypatch):
    """Lets the hub speak TLS too, under a certificate that nobody trusts yet."""
    if not shutil.which("openssl"):
        pytest.skip("the openssl command is not installed")
    path, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hub"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    hub.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    hub.tls.load_cert_chain(path, key)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    return path


def secure(url):
    return url.replace("http:", "https:")


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def start(tonsor, *args):
    return subprocess.Popen(
        [tonsor.path, *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def other_model(tmp_path, layers):
    return files_in(Llama(num_hidden_layers=layers).save(tmp_path / f"layers-{layers}"))


def layers_of(report):
    return report["config"]["num_hidden_layers"]


# The cache


def test_fills_the_cache_as_the_python_clients_do(tonsor, commit, entry, files, folder):
    report = tonsor.json("inspect", NAME)
    assert report["parameters"] == tonsor.json("inspect", folder)["parameters"]
    assert (entry / "refs/main").read_text() == commit
    assert files_in(entry / "snapshots" / commit) == files
    assert files_in(entry / "blobs") == {blob_name(*file): file[1] for file in files.items()}
    for path, data in files.items():
        link = entry / "snapshots" / commit / path
        assert os.readlink(link) == f"../../blobs/{blob_name(path, data)}"


def test_converts_and_compares_by_name(tonsor, commit, folder, tmp_path):
    tonsor("convert", NAME, tmp_path / "out", "--to", "hf-bin")
    tonsor("diff", tmp_path / "out", folder)
    tonsor("diff", folder, NAME)


def test_a_local_path_wins_over_a_name(tonsor, hub, commit, tmp_path):
    Llama(num_hidden_layers=1).save(tmp_path / NAME)
    assert layers_of(tonsor.json("inspect", NAME, cwd=tmp_path)) == 1
    assert not hub.requests


def test_a_second_run_asks_one_question_and_a_commit_none(tonsor, hub, commit):
    tonsor("inspect", NAME)
    hub.requests.clear()
    tonsor("inspect", NAME)
    tonsor("inspect", f"{NAME}@{commit}")
    assert [each.path for each in hub.requests] == [f"/api/models/{NAME}/revision/main"]


def test_a_new_commit_fetches_only_what_changed(tonsor, hub, commit, entry, files):
    tonsor("inspect", NAME)
    newer = hub.publish(NAME, files | {"README.md": b"Better.\n"})
    hub.requests.clear()
    tonsor("inspect", NAME)
    assert hub.downloaded == {"README.md"}
    assert (entry / "refs/main").read_text() == newer
    assert (entry / "snapshots" / newer / WEIGHTS).read_bytes() == files[WEIGHTS]


def test_a_failed_update_leaves_the_old_commit_usable(tonsor, hub, commit, tmp_path):
    tonsor("inspect", NAME)
    hub.publish(NAME, other_model(tmp_path, 1))
    hub.sabotage("/storage/", reply(404))
    tonsor.refuses("inspect", NAME, code="network", says=[WEIGHTS, "404"])
    assert layers_of(tonsor.json("inspect", NAME, env={"HF_HUB_OFFLINE": "1"})) == 3


@pytest.mark.parametrize("revision", ["dev", "v1.0", "refs/pr/1", "a b#?%"])
def test_revisions(tonsor, hub, commit, entry, tmp_path, revision):
    other = hub.publish(NAME, other_model(tmp_path, 1), revision)
    for offline in ("0", "1"):
        report = tonsor.json("inspect", f"{NAME}@{revision}", env={"HF_HUB_OFFLINE": offline})
        assert layers_of(report) == 1
    assert files_in(entry / "refs") == {revision: other.encode()}


def test_a_cache_entry_is_a_source(tonsor, hub, commit, entry, tmp_path):
    other = hub.publish(NAME, other_model(tmp_path, 1), "dev")
    tonsor("inspect", f"{NAME}@{other}")
    assert not (entry / "refs").exists()
    assert layers_of(tonsor.json("inspect", entry)) == 1  # the only snapshot
    tonsor("inspect", NAME)
    assert layers_of(tonsor.json("inspect", entry)) == 3  # the one that refs/main names


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "$HOME/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "${HOME}/old"}, "old"),
        ({"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/$NO_SUCH/"}, "$NO_SUCH"),
    ],
)
def test_where_the_cache_is(tonsor, commit, tmp_path, env, place):
    tonsor("inspect", NAME, env={"HOME": tmp_path, "HF_HOME": None, "XDG_CACHE_HOME": None} | env)
    assert (tmp_path / place / ENTRY / "refs/main").read_text() == commit


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_blob_is_fetched_again(tonsor, commit, blob, files, damage):
    tonsor("inspect", NAME)
    damage(blob)
    tonsor("inspect", NAME)
    assert blob.read_bytes() == files[WEIGHTS]


def test_an_edited_config_is_kept_with_a_warning(tonsor, commit, entry, llama):
    tonsor("inspect", NAME)
    config = llama.config | {"rope_theta": 5e5}
    (entry / "snapshots" / commit / "config.json").write_text(json.dumps(config))
    assert "hub-modified" in codes(tonsor.json("inspect", NAME), "warning")
    assert json.loads((entry / "snapshots" / commit / "config.json").read_text()) == config


def test_a_broken_ref_or_listing_in_the_cache_is_replaced(tonsor, commit, entry):
    tonsor("inspect", NAME)
    tree = entry / "trees" / f"{commit}.json"
    good = tree.read_text()
    tree.write_text(good.replace('"README.md"', '"../README.md"'))
    (entry / "refs/main").write_text("../..")
    tonsor.refuses("inspect", NAME, code="not-found", env={"HF_HUB_OFFLINE": "1"})
    tonsor("inspect", NAME)
    assert (tree.read_text(), (entry / "refs/main").read_text()) == (good, commit)


def test_waits_for_the_lock_and_takes_the_holders_blob(tonsor, hub, commit, entry, blob, files):
    path = entry.parent / ".locks" / ENTRY / f"{blob.name}.lock"
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = start(tonsor, "inspect", NAME)
        assert any("waiting" in line for line in process.stderr)
        blob.write_bytes(files[WEIGHTS])
    process.communicate()
    assert process.returncode == 0
    assert WEIGHTS not in hub.downloaded


def test_runs_at_once_download_each_file_once(tonsor, hub, commit):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: tonsor("inspect", NAME), range(4)))
    assert len(hub.asked("/storage/")) == len(hub.asked("config.json")) == 1


def test_refuses_what_cannot_fit(tonsor, hub, commit):
    def grow(entries):
        return [e | {"lfs": e["lfs"] | {"size": 2**60}} if "lfs" in e else e for e in entries]

    hub.edit_listing = grow
    tonsor.refuses("inspect", NAME, code="no-space", says="HF_HUB_CACHE")
    assert WEIGHTS not in hub.downloaded


# Only the files needed

SIDE = "config.json tokenizer.json tokenizer.model merges.txt chat_template.jinja LICENSE model.py"
NEVER = (
    "onnx/model.onnx onnx/config.json tf_model.h5 tf_model.h5.index.json flax_model.msgpack "
    "model.gguf optimizer.pt training_args.bin rng_state_0.pth openvino_model.bin logo.png "
    "checkpoint-5/model.safetensors .gitattributes"
)
BEST_FIRST = [
    "model.safetensors",
    "model.safetensors.index.json model-00001-of-00002.safetensors odd-name.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json pytorch_model-00001-of-00001.bin",
    "model.safetensors.index.fp16.json model.fp16-00001-of-00001.safetensors",
    "pytorch_model.fp16.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "consolidated.safetensors",
    "consolidated.00.pth consolidated.01.pth checklist.chk",
    "original/consolidated.00.pth original/fp8_scales_0.pt original/params.json "
    "original/tokenizer.model original/checklist.chk",
    "original/mp8/consolidated.00/consolidated-00001-of-00022.pth original/mp8/params.json",
    "original/mp16/consolidated.00/consolidated-00001-of-00011.pth original/mp16/params.json",
    "lone.pt",
]


def repository(*sets):
    """Files of these names; an index names the others of its set."""
    files = {}
    for first, *rest in map(str.split, sets):
        files |= {path: json.dumps({"name": path}).encode() for path in (first, *rest)}
        if ".index." in first:
            files[first] = json.dumps({"weight_map": dict(enumerate(rest * 2))}).encode()
    return files


def fetched(tonsor, hub, files, *options):
    """The files are no model, so the command fails once it has them."""
    hub.publish(NAME, files)
    tonsor("inspect", NAME, *options, status=2)
    return hub.downloaded


@pytest.mark.parametrize("best", range(len(BEST_FIRST)))
def test_takes_the_side_files_and_the_best_weights(tonsor, hub, best):
    files = repository(SIDE, NEVER, *BEST_FIRST[best:])
    assert fetched(tonsor, hub, files) == set(f"{SIDE} {BEST_FIRST[best]}".split())


@pytest.mark.parametrize(
    ("layout", "best"),
    [
        ("hf", 0),
        ("safetensors", 0),
        ("hf-bin", 2),
        ("torch", 2),
        ("adapter", 6),
        ("mistral", 8),
        ("meta", 9),
    ],
)
def test_from_chooses_the_weights(tonsor, hub, layout, best):
    files = repository(SIDE, NEVER, *BEST_FIRST)
    assert fetched(tonsor, hub, files, "--from", layout) == set(
        f"{SIDE} {BEST_FIRST[best]}".split()
    )


@pytest.mark.parametrize("alone", [False, True])
def test_metas_files_under_original(tonsor, hub, files, folder, tmp_path, alone):
    tonsor("convert", folder, tmp_path / "repository/original", "--to", "meta")
    if alone:
        del files[WEIGHTS]
    hub.publish(NAME, files | files_in(tmp_path / "repository"))
    options = [] if alone else ["--from", "meta"]
    assert tonsor.json("inspect", NAME, *options)["layout"] == "meta"
    assert WEIGHTS not in hub.downloaded


def test_a_lone_composer_file(tonsor, hub, folder, tmp_path):
    tonsor("convert", folder, tmp_path / "run.pt", "--to", "composer")
    hub.publish(NAME, {"run.pt": (tmp_path / "run.pt").read_bytes(), "optimizer.pt": b"unused"})
    assert tonsor.json("inspect", NAME, "--from", "composer")["layout"] == "composer"
    assert hub.downloaded == {"run.pt"}


def test_a_lone_gguf_file(tonsor, hub):
    hub.publish(NAME, {"README.md": b"", "small-q8_0.gguf": bytes(small_llama())})
    assert tonsor.json("inspect", NAME)["layout"] == "gguf"


def test_the_config_may_name_the_weights(tonsor, hub):
    named = {"config.json": b'{"transformers_weights": "consolidated.safetensors"}'}
    assert fetched(tonsor, hub, repository(*BEST_FIRST) | named) == {
        "config.json",
        "consolidated.safetensors",
    }


def test_takes_the_modules_of_sentence_transformers(tonsor, hub, entry):
    wanted = f"{WEIGHTS} modules.json 1_Pooling/config.json 2_Dense/config.json 2_Dense/{WEIGHTS}"
    files = repository(wanted, NEVER, "2_Dense/pytorch_model.bin 2_Dense/rust_model.ot")
    assert fetched(tonsor, hub, files) == set(wanted.split())
    (snapshot,) = (entry / "snapshots").iterdir()
    assert files_in(snapshot) == repository(wanted)


def test_like_takes_no_weights(tonsor, hub, commit, folder):
    (folder / "config.json").unlink()
    assert tonsor.json("inspect", folder, "--like", NAME)["config"]["num_attention_heads"] == 6
    assert "config.json" in hub.downloaded
    assert WEIGHTS not in hub.downloaded


def test_skips_a_huge_side_file(tonsor, hub, files):
    hub.publish(NAME, files | {"train.json": b"[]"})
    hub.edit_listing = lambda all: [e | {"size": 10**9} if "train" in e["path"] else e for e in all]
    assert "hub-skipped" in codes(tonsor.json("inspect", NAME), "note")
    assert "train.json" not in hub.downloaded


@pytest.mark.parametrize(
    ("paths", "code"),
    [
        ("model.onnx tf_model.h5", "no-model"),
        ("a.safetensors b.safetensors", "ambiguous"),
        ("model.fp16.safetensors model.bf16.safetensors", "ambiguous"),
    ],
)
def test_will_not_guess_the_weights(tonsor, hub, paths, code):
    hub.publish(NAME, repository(paths))
    tonsor.refuses("inspect", NAME, code=code, says=paths.split())
    assert not hub.downloaded


@pytest.mark.parametrize("shard", ["absent.safetensors", "../../../outside.safetensors"])
def test_an_index_may_name_only_the_repositorys_files(tonsor, hub, shard):
    hub.publish(NAME, {f"{WEIGHTS}.index.json": json.dumps({"weight_map": {"a": shard}}).encode()})
    tonsor.refuses("inspect", NAME, code="not-found", says=shard)


def test_reads_every_page_and_escapes_names(tonsor, hub, entry, llama, tmp_path):
    files = files_in(llama.save(tmp_path / "sharded", shards=3)) | {"é #?%20.txt": b"odd"}
    commit = hub.publish(NAME, files)
    hub.page_size = 2
    tonsor("inspect", NAME)
    assert len(hub.asked("/tree/")) == 3
    assert files_in(entry / "snapshots" / commit) == files


# Tokens and refusals


def test_an_unknown_name_may_be_a_mistyped_path(tonsor, hub, entry):
    tonsor.refuses("inspect", NAME, code="not-found", says=[NAME, "local file", "HF_TOKEN"])
    assert len(hub.requests) == 1
    assert not entry.exists()


@pytest.mark.parametrize(
    "source", ["./a/b", "../a", "a/b/c", "a/b/", "a--b/c", "a/..", "a/b@", "a/b@../../x", "a/b?c"]
)
def test_what_is_no_name_stays_off_the_network(tonsor, hub, tmp_path, source):
    tonsor.refuses("inspect", source, cwd=tmp_path)
    assert not hub.requests


def test_an_unknown_revision(tonsor, commit):
    for revision in ("nope", "f" * 40):
        tonsor.refuses("inspect", f"{NAME}@{revision}", code="hub-revision", says=revision)


def test_a_private_model(tonsor, hub, commit):
    hub.private.add(NAME)
    tonsor.refuses("inspect", NAME, code="not-found", says="private")
    env = {"HF_TOKEN": "hf_other"}
    error = tonsor.refuses("inspect", NAME, code="not-found", says="token in HF_TOKEN", env=env)
    assert "hf_other" not in str(error)
    tonsor("inspect", NAME, env={"HF_TOKEN": hub.token})


def test_a_gated_model(tonsor, hub, commit):
    hub.gated.add(NAME)
    tonsor.refuses("inspect", NAME, code="hub-gated", says=[f"{hub.url}/{NAME}", "no token"])
    tonsor.refuses("inspect", NAME, code="hub-gated", says="no access", env={"HF_TOKEN": "other"})
    tonsor("inspect", NAME, env={"HF_TOKEN": hub.token})


def test_a_rejected_token(tonsor, hub):
    hub.sabotage("/api/", reply(401, X_Error_Message="Invalid credentials in Authorization header"))
    tonsor.refuses("inspect", NAME, code="hub-token", says="HF_TOKEN", env={"HF_TOKEN": "stale"})


@pytest.mark.parametrize(
    ("env", "sent"),
    [
        ({}, "stored"),
        ({"HF_TOKEN": ""}, "stored"),
        ({"HF_TOKEN": " given\r\n", "HUGGING_FACE_HUB_TOKEN": "old"}, "given"),
        ({"HF_TOKEN": "a\r\nRange: b"}, "aRange:b"),
        ({"HUGGING_FACE_HUB_TOKEN": "old"}, "old"),
        ({"HF_TOKEN_PATH": "$HF_HOME/second"}, "other"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "true"}, None),
    ],
)
def test_which_token_is_sent(tonsor, hub, commit, env, sent):
    Path(os.environ["HF_HOME"], "token").write_text("stored\n")
    Path(os.environ["HF_HOME"], "second").write_text("other")
    tonsor("inspect", NAME, env=env)
    assert {each.token for each in hub.requests} == {sent}


@pytest.mark.parametrize("change", ["host", "port", "scheme"])
def test_the_token_stays_with_the_endpoint(tonsor, hub, commit, request, change):
    env = {"HF_TOKEN": hub.token, "HF_ENDPOINT": hub.url}
    with Hub() as storage:
        storage.blobs, storage.requests = hub.blobs, hub.requests
        if change == "scheme":
            bundle = request.getfixturevalue("certificate")
            env |= {"HF_ENDPOINT": secure(hub.url), "CURL_CA_BUNDLE": bundle}
        hub.storage_url = {
            "host": hub.url.replace("127.0.0.1", "localhost"),
            "port": storage.url,
            "scheme": hub.url,
        }[change]
        tonsor("inspect", NAME, env=env)
    (redirected,) = hub.asked("/storage/")
    assert redirected.url.startswith(hub.storage_url)
    assert redirected.token is None
    assert {each.token for each in hub.requests if each is not redirected} == {hub.token}


def test_the_token_does_not_follow_a_link_to_a_next_page(tonsor, hub, commit):
    with Hub() as other:
        other.sabotage("/more", reply(200, b"[]"))
        hub.sabotage("/tree/", reply(200, b"[]", Link=f'<{other.url}/more>; rel="next"'))
        tonsor.refuses("inspect", NAME, code="no-model", env={"HF_TOKEN": hub.token})
    assert [each.token for each in other.requests] == [None]


def test_the_token_follows_a_renamed_model(tonsor, hub, files):
    hub.publish(NAME, files)
    hub.private.add(NAME)

    def moved(handler):
        handler.send(307, {"Location": handler.path.replace("old/name", NAME)}, b"")

    hub.sabotage("old/name", *[moved] * 10)
    tonsor("inspect", "old/name", env={"HF_TOKEN": hub.token})


# Without the hub


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline(tonsor, hub, commit, entry, blob, variable):
    env = {variable: "Yes"}
    tonsor.refuses("inspect", NAME, code="not-found", says=[variable, "local file"], env=env)
    assert not hub.requests
    tonsor("inspect", NAME)
    hub.requests.clear()
    (entry / "snapshots" / commit / "README.md").unlink()
    assert not codes(tonsor.json("inspect", NAME, env=env), "warning")
    blob.unlink()
    tonsor.refuses("inspect", NAME, code="not-downloaded", says=variable, env=env)
    assert not hub.requests


def test_offline_names_a_missing_shard(tonsor, hub, entry, llama, tmp_path):
    commit = hub.publish(NAME, files_in(llama.save(tmp_path / "sharded", shards=2)))
    tonsor("inspect", NAME)
    shard = entry / "snapshots" / commit / "model-00002-of-00002.safetensors"
    shard.unlink()
    env = {"HF_HUB_OFFLINE": "1"}
    tonsor.refuses("inspect", NAME, code="not-downloaded", says=shard.name, env=env)


def test_falls_back_to_the_cache_with_a_warning(tonsor, hub, commit, entry, nowhere):
    tonsor("inspect", NAME)
    assert codes(tonsor.json("inspect", NAME, env={"HF_ENDPOINT": nowhere}), "warning") == [
        "hub-cached"
    ]
    hub.requests.clear()
    hub.sabotage("/api/", reply(503))
    assert codes(tonsor.json("inspect", NAME), "warning") == ["hub-cached"]
    assert len(hub.requests) == 1


def test_falls_back_for_a_gated_model_that_is_cached(tonsor, hub, commit, entry):
    tonsor("inspect", NAME)
    shutil.rmtree(entry / "trees")
    (entry / "snapshots" / commit / "README.md").unlink()
    hub.gated.add(NAME)
    assert codes(tonsor.json("inspect", NAME), "warning") == ["hub-cached"]


def test_falls_back_for_a_commit_that_lacks_a_side_file(tonsor, hub, commit, entry):
    tonsor("inspect", NAME)
    (entry / "snapshots" / commit / "README.md").resolve().unlink()
    hub.sabotage("/resolve/", *[reply(503, Retry_After=0)] * 5)
    warnings = codes(tonsor.json("inspect", f"{NAME}@{commit}"), "warning")
    assert warnings == ["hub-cached", "not-downloaded"]


def test_never_falls_back_to_a_commit_known_to_be_stale(tonsor, hub, commit, tmp_path):
    tonsor("inspect", NAME)
    hub.publish(NAME, other_model(tmp_path, 1))
    hub.sabotage("/tree/", reply(400))
    tonsor.refuses("inspect", NAME, code="network", says="400")


def test_keeps_trying_when_the_cache_will_not_do(tonsor, hub, commit, blob):
    tonsor("inspect", NAME)
    blob.unlink()
    hub.sabotage("/api/", reply(503), reply(503, Retry_After=0))
    assert not codes(tonsor.json("inspect", NAME), "warning")
    assert blob.exists()


def test_no_network_and_no_cache(tonsor, hub, nowhere):
    env = {"HF_ENDPOINT": nowhere.replace("//", "//user:password@")}
    error = tonsor.refuses("inspect", NAME, code="network", says=[nowhere, "local file"], env=env)
    assert "password" not in str(error)


@pytest.mark.parametrize("endpoint", ["127.0.0.1", "file:///"])
def test_the_endpoint_must_be_http(tonsor, hub, endpoint):
    tonsor.refuses("inspect", NAME, code="hub-settings", env={"HF_ENDPOINT": endpoint})


# Proxies and certificates


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxies(tonsor, hub, commit, nowhere, tmp_path, variable):
    tonsor("inspect", NAME, env={"HF_ENDPOINT": nowhere, variable: hub.url})
    assert all(each.url.startswith(nowhere) for each in hub.requests)
    tonsor("inspect", NAME, env={variable: nowhere, "NO_PROXY": "127.0.0.1", "HF_HOME": tmp_path})


def test_a_tunnel_never_sees_the_token(tonsor, hub, commit, certificate):
    with Hub() as proxy:
        env = {"HF_ENDPOINT": secure(hub.url), "SSL_CERT_FILE": certificate}
        tonsor("inspect", NAME, env=env | {"HTTPS_PROXY": proxy.url, "HF_TOKEN": hub.token})
    assert {(each.method, each.token) for each in proxy.requests} == {("CONNECT", None)}


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_certificates(tonsor, hub, commit, certificate, variable):
    env = {"HF_ENDPOINT": secure(hub.url) + "/"}
    tonsor.refuses("inspect", NAME, code="network", says="REQUESTS_CA_BUNDLE", env=env)
    assert not hub.requests
    tonsor("inspect", NAME, env=env | {variable: certificate})


# A bad network


@pytest.mark.parametrize("stage", ["/revision/", "/tree/", "/resolve/", "/storage/"])
def test_retries(tonsor, hub, commit, entry, files, stage):
    busy = [reply(429, RateLimit='"api";r=0;t=0'), reply(502, b"Bad Gateway", Retry_After=0)]
    hub.sabotage(stage, drop_after(5), *busy)
    tonsor("inspect", NAME)
    assert not hub.faults
    assert files_in(entry / "snapshots" / commit) == files


def test_retries_when_the_server_hangs_up(tonsor, hub, commit):
    hub.sabotage("/revision/", hang_up)
    tonsor("inspect", NAME)
    assert len(hub.asked("/revision/")) == 2


def test_gives_up_in_the_end(tonsor, hub, commit, entry):
    hub.sabotage("/storage/", *[reply(503, Retry_After=0)] * 20)
    tonsor.refuses("inspect", NAME, code="network", says=[WEIGHTS, "503"])
    assert len(hub.asked("/storage/")) == 5
    assert not list(entry.glob("blobs/*.incomplete"))


@pytest.mark.parametrize("header", [{"Retry_After": 86400}, {"RateLimit": '"api";r=0;t=86400'}])
def test_does_not_wait_all_day(tonsor, hub, header):
    hub.sabotage("/api/", reply(429, **header))
    tonsor.refuses("inspect", NAME, code="network", says=["429", "HF_TOKEN"])
    assert len(hub.requests) == 1


def test_resumes_for_as_long_as_it_gets_further(tonsor, hub, commit, blob, files):
    hub.sabotage("/storage/", *[drop_after(1000)] * 5)
    tonsor("inspect", NAME)
    ranges = [each.range for each in hub.asked("/storage/")]
    assert ranges == [None] + [f"bytes={n}000-" for n in range(1, 6)]
    assert blob.read_bytes() == files[WEIGHTS]


def test_leaves_a_stalled_connection(tonsor, hub, commit):
    hub.sabotage("/storage/", stall_after(1000))
    tonsor("inspect", NAME, env={"HF_HUB_DOWNLOAD_TIMEOUT": 1})
    assert hub.asked("/storage/")[-1].range == "bytes=1000-"


@pytest.mark.parametrize("faults", [[], [ignore_range]])
def test_resumes_an_earlier_download(tonsor, hub, commit, blob, partial, files, faults):
    partial.write_bytes(files[WEIGHTS][:5000])
    hub.sabotage("/storage/", *faults)
    tonsor("inspect", NAME)
    assert [each.range for each in hub.asked("/storage/")] == ["bytes=5000-"]
    assert blob.read_bytes() == files[WEIGHTS]
    assert not partial.exists()


def test_an_earlier_download_may_be_whole(tonsor, hub, commit, partial, files):
    partial.write_bytes(files[WEIGHTS])
    tonsor("inspect", NAME)
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize("size", [5000, 10**6])
def test_starts_over_when_an_earlier_download_is_wrong(tonsor, commit, blob, partial, files, size):
    partial.write_bytes(bytes(size))
    tonsor("inspect", NAME)
    assert blob.read_bytes() == files[WEIGHTS]


def test_shows_progress_on_a_terminal(tonsor, hub, commit):
    hub.sabotage("/storage/", *[drop_after(1000)] * 3)  # slow enough to earn a bar
    screen, terminal = os.openpty()
    subprocess.run([tonsor.path, "inspect", NAME], stdout=terminal, stderr=terminal, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"downloading [" in shown.read(65536)


def test_an_interrupt_keeps_what_has_arrived(tonsor, hub, commit, entry, blob, partial):
    hub.sabotage("/storage/", stall_after(1000))
    process = start(tonsor, "inspect", NAME)
    wait_for(lambda: partial.exists() and partial.stat().st_size == 1000)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode != 0
    assert not blob.exists()
    assert not (entry / "refs").exists()
    tonsor("inspect", NAME)
    assert [each.range for each in hub.asked("/storage/")] == [None, "bytes=1000-"]


# A bad server


@pytest.mark.parametrize(("word", "path"), [("/storage/", WEIGHTS), ("config.json", "config.json")])
def test_checksums(tonsor, hub, commit, entry, files, word, path):
    hub.sabotage(word, flip_a_bit)
    name = blob_name(path, files[path])
    tonsor.refuses("inspect", NAME, code="checksum", says=[path, name])
    assert not list(entry.glob(f"blobs/{name}*"))
    tonsor("inspect", NAME)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (reply(200, bytes(10**6)), "more bytes"),
        (reply(206, b"abc", Content_Range="bytes 9-11/12"), "another range"),
        (reply(206, b"abc"), "another range"),
        (reply(302, Location="file:///dev/null"), "other than an HTTP"),
        (reply(302, Location="/storage/again"), "without end"),
        (reply(302), "302"),
    ],
)
def test_wrong_content(tonsor, hub, commit, blob, fault, says):
    hub.sabotage("/storage/", *[fault] * 20)
    tonsor.refuses("inspect", NAME, code="network", says=says)
    assert not blob.exists()


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        ("/revision/", reply(200, b"<html>Sign in to the wifi</html>")),
        ("/revision/", reply(200, b'{"sha": "../../../escaped"}')),
        ("/revision/", reply(200, b"{}")),
        ("/tree/", reply(200, b"{}")),
        ("/tree/", reply(200, b"[]", Link='<?cursor=1>; rel="next"')),
    ],
)
def test_wrong_answers(tonsor, hub, commit, entry, stage, fault):
    hub.sabotage(stage, *[fault] * 5)
    tonsor.refuses("inspect", NAME, code="hub-reply")
    assert not entry.parent.exists()


@pytest.mark.parametrize(
    "change",
    [
        *({"path": path} for path in ("../a.json", "/a.json", "a/../../b", "./a.json", "a//b", "")),
        {"path": None},
        {"oid": "../" * 13 + "a"},
        {"lfs": {"oid": "../" * 21 + "a", "size": 1}},
        {"lfs": {"size": 1}},
        {"size": -1},
    ],
    ids=str,
)
def test_a_listing_cannot_lead_out_of_the_cache(tonsor, hub, commit, entry, change):
    extra = {"type": "file", "path": "a.json", "size": 1, "oid": "a" * 40}
    hub.edit_listing = lambda entries: [*entries, extra | change]
    tonsor.refuses("inspect", NAME, code="hub-reply")
    assert not entry.parent.exists()


def test_the_servers_words_cannot_drive_a_terminal(tonsor, hub):
    hub.sabotage("/api/", reply(400, X_Error_Message="all \x1b[2Jgone"))
    stderr = tonsor("inspect", NAME, status=2).stderr
    assert "gone" in stderr
    assert "\x1b" not in stderr
