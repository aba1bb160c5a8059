"""Hub sources, against a server of our own."""

import contextlib
import hashlib
import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
from harness import (
    PROGRAM,
    graftfs,
    mounted,
    read_tensors,
    read_tree,
    refusal,
    write_model,
    write_recipe,
)
from hub_server import Hub, Reply, describe, error, ranged
from mounts import MIB, wait_until

REPO = "org/donor"
TOKEN = "hf_testTokenOfNoValue"
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


def noise(seed, size):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    """The head lies in two of three shards, between tensors that a graft does not need."""
    folder = write_model(
        tmp_path_factory.mktemp("donor"),
        {"body.0": noise(0, MIB)},
        {"body.1": noise(1, 3 * MIB), "mtp.a": noise(2, 2 * MIB + 77), "body.2": noise(3, MIB)},
        {"mtp.b": noise(4, 5000), "body.3": noise(5, 100), "mtp.c": noise(6, 300_000)}
        | {"body.4": noise(7, MIB)},
        config={"model_type": "test"},
    )
    (folder / "notes").mkdir()
    (folder / "notes" / "read me #1?.txt").write_text("hello")
    (folder / "empty").touch()
    return folder


@pytest.fixture
def hub(donor, tmp_path, monkeypatch):
    """Every test of this file goes through here, so none can reach the real Hub."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    server = Hub()
    server.commit = server.publish(REPO, read_tree(donor))
    monkeypatch.setenv("HF_ENDPOINT", server.api.url + "/")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.chdir(tmp_path)
    yield server
    server.close()


pytestmark = pytest.mark.usefixtures("hub")


class Graft:
    """The donor's head on a local model."""

    def __init__(self, folder, donor):
        self.folder, self.count = folder, 0
        self.target = write_model(folder / "target", {"own": noise(9, 64)}, config={})
        self.flags = "--graft", f"mtp.*={REPO}"
        head = {name: t for name, t in read_tensors(donor).items() if name.startswith("mtp.")}
        self.size = sum(len(data) for _, _, data in head.values())
        self.expected = read_tensors(self.target) | head

    def arguments(self, *flags):
        self.count += 1
        return "export", self.target, self.folder / f"out{self.count}", *self.flags, *flags

    def check(self, *flags):
        arguments = self.arguments(*flags)
        done = graftfs(*arguments)
        assert read_tensors(arguments[2]) == self.expected
        return done.stderr

    def refusal(self, *flags):
        arguments = self.arguments(*flags)
        message = refusal(*arguments)
        assert not arguments[2].exists()
        return message

    def mounted(self, mnt, *flags):
        return mounted(self.target, mnt, *self.flags, *flags)


@pytest.fixture
def graft(tmp_path, donor):
    return Graft(tmp_path, donor)


def sent(requests):
    return sum(request.sent for request in requests)


def downloads(requests):
    return [request for request in requests if request.name]


def is_data(request):
    """A request for tensors, not for a header."""
    first, last = request.range or (0, 0)
    return request.kind == "blob" and last - first > 100_000


def first_times(count, applies, fault):
    """A fault that strikes the first `count` requests it applies to."""
    left = [count]

    def strike(request, reply):
        if not applies(request) or not left[0]:
            return None
        left[0] -= 1
        return fault(request, reply)

    strike.left = left
    return strike


def cached(cache, name):
    return sorted(cache.rglob(name))


def test_graft_transfers_little_and_then_works_offline(hub, graft, donor, mnt, monkeypatch):
    with graft.mounted(mnt):
        requests = hub.take_requests()
        assert read_tensors(mnt) == graft.expected
        assert not hub.take_requests()
    donor_size = sum(map(len, read_tree(donor).values()))
    assert graft.size < sent(requests) <= graft.size + donor_size // 100
    assert SHARDS[0] not in {request.name for request in requests}
    assert len([request for request in requests if is_data(request)]) == 2

    graft.check()
    assert [request.kind for request in hub.take_requests()] == ["revision"]
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "Yes")
        assert graft.check() == ""
        assert "HF_HUB_OFFLINE" in refusal("export", REPO, "whole")
        assert not hub.take_requests()
    hub.close()
    assert hub.commit in graft.check()


def test_ls_and_plan_read_headers_alone(hub):
    assert "mtp.c" in graftfs("ls", f"hf://{REPO}").stdout
    assert f"hf://{REPO}@{hub.commit}" in graftfs("plan", REPO, "--json").stdout
    assert sent(hub.take_requests()) < 20_000


def test_whole_model_with_a_paged_listing(hub, donor, mnt):
    hub.page_size = 3
    for _ in range(2):
        with mounted(REPO, mnt):
            assert read_tree(mnt) == read_tree(donor)
    requests = hub.take_requests()
    assert [request.kind for request in requests].count("tree") == 3
    assert sent(downloads(requests)) == sum(map(len, read_tree(donor).values()))


def test_exported_links_do_not_lead_into_the_cache(donor, tmp_path, cache):
    graftfs("export", REPO, "out", "--symlinks")
    cache.rename(tmp_path / "gone")
    assert read_tree(tmp_path / "out") == read_tree(donor)


def test_revision_subfolder_and_single_file(hub, donor, tmp_path):
    files = {f"text/{name}": content for name, content in read_tree(donor).items()}
    commit = hub.publish(REPO, files | {"textual": b"x"}, "refs/pr/1")
    graftfs("export", f"hf://{REPO}@refs%2Fpr%2F1/text/", "folder")
    assert read_tree(tmp_path / "folder") == read_tree(donor)
    hub.take_requests()
    graftfs("export", f"{REPO}@{commit}/text/{SHARDS[0]}", "file")
    assert list(read_tensors(tmp_path / "file")) == ["body.0"]
    assert not hub.take_requests()
    assert "nothing" in refusal("plan", f"hf://{REPO}/vision")
    assert "revision" in refusal("plan", f"hf://{REPO}@v9")
    assert "hf://org/name" in refusal("plan", f"hf://{REPO}/../other")


def test_a_branch_that_moves(hub, graft, tmp_path):
    """One plan keeps to its commit, and the next sees the new one."""
    newer = write_model(tmp_path / "newer", {"mtp.a": noise(11, 99)}, config={})
    hub.fault = lambda request, reply: hub.publish(REPO, read_tree(newer)) and None
    graft.check()
    graft.expected = read_tensors(graft.target) | read_tensors(newer)
    graft.check()


def test_manifest_records_the_commit_and_no_token(hub, graft, mnt, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    log = graft.check("--manifest", "--log-level", "debug")
    manifest = (tmp_path / "out1" / "graftfs-manifest.json").read_text()
    assert f"hf://{REPO}@{hub.commit}" in manifest
    assert sent(hub.take_requests()) < graft.size * 1.05
    with graft.mounted(mnt):
        shown = [(mnt / ".graftfs" / name).read_text() for name in ("plan.txt", "status.json")]
        assert not any(TOKEN in text for text in [log, *shown, Path("/proc/mounts").read_text()])
        assert not any(TOKEN.encode() in content for content in read_tree(tmp_path).values())


@pytest.mark.parametrize("place", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_token_opens_a_gate_and_stays_with_the_hub(hub, graft, tmp_path, monkeypatch, place):
    def gate(request, reply):
        if request.kind == "resolve" and request.authorization != f"Bearer {TOKEN}":
            return error(401, "GatedRepo")
        if "Link" in reply.headers:
            reply.headers["Link"] = reply.headers["Link"].replace(hub.api.url, hub.downloads.url)

    hub.fault, hub.page_size = gate, 5
    message = graft.refusal()
    assert "gated" in message and "HF_TOKEN" in message
    if place == "file":
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf" / "token").write_text(TOKEN + "\r\n")
    else:
        monkeypatch.setenv(place, TOKEN)
    graft.check("--cache", "fresh")
    assert hub.ports_given_a_token == {hub.api.server_port}


def test_a_token_that_has_been_renewed_is_read_again(hub, graft, tmp_path):
    file = tmp_path / "hf" / "token"
    file.parent.mkdir()
    file.write_text("expiring")

    def expire(request, reply):
        if request.kind == "resolve" and request.authorization != f"Bearer {TOKEN}":
            file.write_text(TOKEN)
            return Reply(401)

    hub.fault = expire
    graft.check()
    assert hub.ports_given_a_token == {hub.api.server_port}


def test_token_with_a_line_break_is_refused_unseen(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\nX-Other: 1")
    message = refusal("plan", REPO)
    assert "HF_TOKEN" in message and TOKEN not in message and not hub.requests


def test_renamed_repository(hub, graft, monkeypatch):
    graft.flags = "--graft", "mtp.*=org/old"
    hub.refs["org/old", hub.commit] = hub.commit
    hub.fault = first_times(
        1,
        lambda request: request.kind == "revision",
        lambda *_: Reply(307, headers={"Location": f"/api/models/{REPO}/revision/main"}),
    )
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    graft.check()
    assert all(request.authorization for request in hub.requests if request.kind != "blob")


def test_mistyped_path_names_both_readings(hub):
    message = refusal("plan", "models/fintune")
    assert "models/fintune" in message and "no such" in message and "Hub" in message
    assert "no such" not in refusal("plan", "hf://models/fintune")
    hub.take_requests()
    for path in ("./models/fintune", "models/fine/tune", "models/x.safetensors"):
        assert path.removeprefix("./") in refusal("plan", path)
    assert not hub.requests
    hub.close()
    message = refusal("plan", "models/fintune")
    assert "no such" in message and "network" in message


def test_existing_path_wins_over_the_hub(hub, tmp_path):
    write_model(tmp_path / REPO, {"local": noise(1, 8)})
    assert "local" in graftfs("ls", REPO).stdout and not hub.requests


def answer(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request, reply: Reply(status, b"<html>no</html>", headers)


def cut(request, reply):
    reply.cut_after = len(reply.body) // 2
    return reply


def shifted(request, reply):
    """Other bytes than were asked for, truthfully labelled."""
    first, last = request.range
    total = reply.headers["Content-Range"].partition("/")[2]
    return Reply(
        206, b"\0" + reply.body[:-1], {"Content-Range": f"bytes {first - 1}-{last - 1}/{total}"}
    )


def relabelled(label):
    def fault(request, reply):
        first, last = request.range
        headers = {"Content-Range": label.format(first=first, last=last, short=last - 1)}
        return Reply(206, bytes(len(reply.body)), headers if label else {})

    return fault


def shortened(request, reply):
    first, last = request.range
    total = reply.headers["Content-Range"].partition("/")[2]
    headers = {"Content-Range": f"bytes {first}-{first + 49_999}/{total}"}
    return Reply(206, reply.body[:50_000], headers)


@pytest.mark.parametrize(
    "applies, count, fault",
    [
        pytest.param(lambda r: r.kind == "tree", 1, answer(429, RateLimit='"api";t=0'), id="429"),
        pytest.param(lambda r: r.kind == "tree", 1, cut, id="cut listing"),
        pytest.param(lambda r: r.kind == "resolve", 5, answer(503, Retry_After=0), id="503"),
        pytest.param(is_data, 7, cut, id="cut"),
        pytest.param(is_data, 2, shifted, id="shifted"),
        pytest.param(is_data, 20, shortened, id="short ranges"),
    ],
)
def test_passing_faults_end_in_the_right_bytes(hub, graft, applies, count, fault):
    hub.fault = first_times(count, applies, fault)
    graft.check()
    assert hub.fault.left == [0]
    if fault is not shifted:
        assert sent(hub.requests) < graft.size * 1.02


@pytest.mark.parametrize(
    "fault, cause",
    [
        (answer(429, Retry_After=0), "rate limit"),
        (answer(429, RateLimit='"resolvers";r=0;t=3599'), "3600 s"),
        (answer(500, Retry_After=0), "HTTP 500"),
        (answer(403), "refused (HTTP 403)"),
        (answer(200), "neither the range"),
        (answer(302), "not an http"),
        (answer(302, Location="file:///no/such/file"), "not an http"),
        (answer(206, Content_Encoding="gzip"), "compressed"),
        (shifted, "Content-Range"),
        (relabelled(""), "Content-Range"),
        (relabelled("bytes {first}-{last}/99999999"), "Content-Range"),
        (relabelled("bytes {first}-{short}/*"), "Content-Range"),
    ],
)
def test_lasting_faults_are_named_and_leave_no_trace(hub, graft, fault, cause):
    hub.fault = lambda request, reply: is_data(request) and fault(request, reply)
    message = graft.refusal()
    assert cause in message and ".safetensors" in message and "signature" not in message
    hub.fault = lambda request, reply: None
    graft.check()


def test_redirects_in_a_circle(hub):
    hub.fault = answer(302, Location=f"/api/models/{REPO}/revision/main")
    assert "redirects" in refusal("plan", REPO)


def test_redirect_is_kept_until_it_expires(hub, graft):
    graft.check("--cache", "other")
    resolved = [r.name for r in hub.take_requests() if r.kind == "resolve" and r.name in SHARDS]
    assert sorted(resolved) == SHARDS[1:]

    def expire(request, reply):
        hub.signature += 1
        return Reply(403)

    hub.fault = first_times(1, is_data, expire)
    graft.check()
    assert hub.signature == 1


def test_an_address_that_is_bound_to_the_resolvers_range(hub, graft):
    bound = {}

    def bind(request, reply):
        if request.kind == "resolve":
            bound[request.name] = request.range
        elif request.kind == "blob" and bound[request.name] not in (None, request.range):
            return Reply(403)

    hub.fault = bind
    graft.check()
    resolved = [r.name for r in hub.requests if r.kind == "resolve" and r.name in SHARDS]
    assert sorted(resolved) == SHARDS[1:]


@pytest.mark.parametrize("kind", ["revision", "tree", "resolve"])
def test_a_token_that_is_no_longer_valid(hub, graft, monkeypatch, kind):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fault = lambda request, reply: request.kind == kind and Reply(401)
    message = graft.refusal()
    assert "log in again" in message and "HF_TOKEN" in message and TOKEN not in message


@pytest.mark.parametrize(
    "source",
    [
        f"hf://models/{REPO}",
        f"hf://models/{REPO}@main",
        f"https://huggingface.co/{REPO}",
        f"https://huggingface.co/{REPO}/",
        f"https://hf.co/{REPO}/tree/main?library=transformers",
    ],
)
def test_other_ways_to_write_a_model(source):
    assert graftfs("plan", source).stdout == graftfs("plan", f"hf://{REPO}").stdout


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/model",
        "https://user:secret@example.org/org/name?signature=secret",
        "https://example.org/recipe.yaml",
        f"https://huggingface.co/datasets/{REPO}",
        f"hf://datasets/{REPO}",
        "file:///models/base",
    ],
)
def test_any_other_url_is_refused_as_one(hub, url):
    message = refusal("plan", url)
    assert "URL" in message and "no such" not in message.lower() and "secret" not in message
    assert not hub.requests


@pytest.mark.parametrize("home", ["$PLACE/hf", "${PLACE}/hf", "~/hf"])
def test_variables_in_hf_home(hub, donor, tmp_path, monkeypatch, home):
    fill_user_cache(tmp_path / "hf" / "hub", hub.commit, read_tree(donor))
    for name, value in {"HF_HOME": home, "PLACE": tmp_path, "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    graftfs("export", REPO, "out")
    assert not downloads(hub.requests)


def test_server_that_ignores_range(hub, graft):
    files = hub.commits[hub.commit]
    hub.fault = lambda r, reply: reply.status == 206 and ranged(files[r.name], None)
    graft.check()
    assert len([r for r in hub.requests if r.kind == "blob"]) == 4


@pytest.mark.parametrize("name", [SHARDS[1], "config.json"])
def test_whole_download_is_checked_against_its_hash(hub, donor, tmp_path, name):
    files = hub.commits[hub.commit]
    sound = files[name]
    files[name] = sound[:-3] + bytes([sound[-3] ^ 1]) + sound[-2:]
    for flags in [], ["--cache-size", "0"]:
        message = refusal("export", REPO, "out", *flags)
        assert name in message and ("SHA-256" if name in SHARDS else "hash") in message
    files[name] = sound
    graftfs("export", REPO, "out")
    assert read_tree(tmp_path / "out") == read_tree(donor)


@pytest.mark.parametrize(
    "name", ["../escape", "/escape", "a/../../escape", "a//b", "", "a\0b", "config.json/x", "empty"]
)
def test_listing_with_a_bad_name_is_refused(hub, tmp_path, name):
    hub.listings[hub.commit].append(describe(name, b"x"))
    assert "listing" in refusal("export", REPO, "out")
    assert not downloads(hub.requests) and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "kind, body, cause",
    [
        ("revision", b"<html>", "not JSON"),
        ("revision", b'{"sha": "../../x"}', "no commit"),
        ("tree", b'{"error": 1}', "not a list"),
        ("tree", b'[{"type": "file", "path": "a", "size": -1}]', "size"),
    ],
)
def test_senseless_replies(hub, kind, body, cause):
    hub.fault = lambda request, reply: request.kind == kind and Reply(200, body)
    assert cause in refusal("plan", REPO)


def test_listing_without_end(hub):
    link = {"Link": f'</api/models/{REPO}/tree/main>; rel="next"'}
    hub.fault = lambda request, reply: request.kind == "tree" and Reply(200, b"[]", link)
    assert "never end" in refusal("plan", REPO)


def fill_user_cache(folder, commit, files):
    """As huggingface_hub lays it out."""
    root = folder / "models--org--donor"
    for part in ("blobs", "refs"):
        (root / part).mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    for name, content in files.items():
        item = describe(name, content)
        blob = root / "blobs" / item.get("lfs", item)["oid"]
        blob.write_bytes(content)
        link = root / "snapshots" / commit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return root / "snapshots" / commit


def test_files_in_the_users_hub_cache_are_used(hub, donor, tmp_path):
    files = read_tree(donor)
    snapshot = fill_user_cache(tmp_path / "hf" / "hub", "0" * 40, files)  # An older commit.
    (snapshot / SHARDS[0]).write_bytes(files[SHARDS[0]][:-1])
    (snapshot / "config.json").write_bytes(files["config.json"].upper())
    graftfs("export", REPO, "out")
    assert read_tree(tmp_path / "out") == files
    assert {request.name for request in downloads(hub.requests)} == {SHARDS[0], "config.json"}


def test_partial_snapshot_serves_offline(hub, graft, donor, tmp_path, monkeypatch):
    files = {name: content for name, content in read_tree(donor).items() if name != SHARDS[0]}
    fill_user_cache(tmp_path / "elsewhere", hub.commit, files)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    graft.check()
    assert SHARDS[0] in refusal("export", REPO, "whole")
    assert not hub.requests


def test_pins_on_a_hub_model_need_no_download(hub, donor, tmp_path):
    pins = {name: hashlib.sha256(data).hexdigest() for name, data in read_tree(donor).items()}
    recipe = {"from": {"path": f"hf://{REPO}", "pins": "pins.json"}, "steps": [{"keep": "mtp.b"}]}
    write_recipe(tmp_path / "recipe.json", recipe)
    (tmp_path / "pins.json").write_text(json.dumps(pins))
    graftfs("export", "recipe.json", "out")
    assert sent(hub.requests) < 25_000
    (tmp_path / "pins.json").write_text(json.dumps(pins | {SHARDS[2]: "0" * 64}))
    assert SHARDS[2] in refusal("export", "recipe.json", "wrong")


@pytest.fixture
def large(hub, tmp_path):
    """A model of several requests."""
    folder = write_model(tmp_path / "large", {"weight": noise(20, 40 * MIB)})
    hub.publish("org/large", read_tree(folder))
    return folder


def test_download_is_parallel_and_resumes_after_a_kill(hub, large, tmp_path, cache):
    def stall(request, reply):
        if is_data(request):
            reply.cut_after, reply.stall = 4 * MIB, True

    hub.fault = stall
    with subprocess.Popen([PROGRAM, "export", "org/large", "killed"]) as process:
        # All three requests hang, so this much arrives only if they run at once.
        while sum(path.stat().st_blocks for path in cached(cache, "data")) * 512 < 9 * MIB:
            assert process.poll() is None and not hub.closed.wait(0.02)
        process.send_signal(signal.SIGKILL)
    assert len([request for request in hub.take_requests() if is_data(request)]) == 3
    hub.fault = lambda request, reply: None
    graftfs("export", "org/large", "out")
    assert read_tree(tmp_path / "out") == read_tree(large)
    assert sent(hub.requests) < 33 * MIB


def scribble(path):
    rng = random.Random(1)
    with open(path, "r+b") as file:
        for offset in range(5, path.stat().st_size, 400_000):
            file.seek(offset)
            file.write(rng.randbytes(8))


def halve(path):
    os.truncate(path, path.stat().st_size // 2 + 1)


@pytest.mark.parametrize("name", ["data", "pieces"])
@pytest.mark.parametrize("damage", [scribble, halve, os.unlink])
def test_damaged_cache_is_downloaded_again(hub, graft, cache, monkeypatch, name, damage):
    graft.check()
    for path in cached(cache, name):
        damage(path)
    hub.take_requests()
    graft.check()
    assert downloads(hub.requests)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    graft.check()


def test_damaged_whole_file_is_not_passed_through(donor, cache, mnt):
    graftfs("export", REPO, "out")
    for path in cached(cache, "data"):
        scribble(path)
    with mounted(REPO, mnt):
        assert read_tree(mnt) == read_tree(donor)


def test_cache_damaged_under_a_mount(graft, cache, mnt):
    with graft.mounted(mnt):
        for path in cached(cache, "data"):
            scribble(path)
        assert read_tensors(mnt) == graft.expected


@pytest.mark.concurrent
def test_processes_share_a_cache(hub, graft, donor, tmp_path, monkeypatch):
    commands = [graft.arguments(), graft.arguments(), ("export", REPO, "whole")]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda arguments: graftfs(*arguments), commands))
    assert read_tensors(tmp_path / "out1") == read_tensors(tmp_path / "out2") == graft.expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    graftfs("export", REPO, "offline")
    assert read_tree(tmp_path / "whole") == read_tree(tmp_path / "offline") == read_tree(donor)


@pytest.mark.parametrize("size", [0, MIB])
def test_cache_without_room(hub, graft, cache, mnt, tmp_path, monkeypatch, size):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    assert "no room" in graft.check("--cache-size", size)
    with graft.mounted(mnt, "--cache-size", size):
        hub.take_requests()
        assert read_tensors(mnt) == graft.expected and not hub.requests
        assert sum(path.stat().st_blocks for path in cached(cache, "data")) * 512 <= size
    (tmp_path / "temporary").rmdir()
    assert "--cache-size" in graft.refusal("--cache-size", size)


@pytest.mark.concurrent
def test_lazy_mount_downloads_on_read_and_only_once(hub, graft, mnt):
    with graft.mounted(mnt, "--lazy"):
        assert sent(hub.requests) < 20_000
        with ThreadPoolExecutor() as pool:
            assert all(t == graft.expected for t in pool.map(read_tensors, [mnt] * 4))
    assert graft.size < sent(hub.requests) < graft.size * 1.02


def test_lazy_read_fails_at_its_deadline_and_recovers(hub, graft, mnt, monkeypatch):
    def hang(request, reply):
        reply.cut_after, reply.stall = 0, True

    monkeypatch.setenv("GRAFTFS_READ_DEADLINE", "1")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")
    with graft.mounted(mnt, "--lazy"):
        hub.fault = hang
        with pytest.raises(OSError, match="Input/output"):
            read_tensors(mnt)
        assert "deadline" in (mnt / ".graftfs" / "status.json").read_text()
        hub.fault = lambda request, reply: None
        hub.closed.set()  # Ends the requests that readahead left hanging.

        def reads_again():
            with contextlib.suppress(OSError):
                return read_tensors(mnt)

        assert wait_until(reads_again) == graft.expected


def test_any_part_of_a_split_gguf_on_the_hub_is_the_whole_model(hub, tmp_path):
    (local := tmp_path / "repository" / "F32").mkdir(parents=True)
    tensors = {f"blk.{n}.attn_q.weight": noise(n, 4 * MIB).view(np.int32) for n in range(3)}
    llama_cpp.write(local / "tiny.gguf", {}, tensors, split_max_tensors=2)
    llama_cpp.write(local / "other.gguf", {}, {"weight": np.ones(4, np.float32)})
    hub.publish("org/gguf", read_tree(local.parent))
    assert "several GGUF models" in refusal("ls", "hf://org/gguf/F32")
    graftfs("export", "hf://org/gguf/F32/tiny-00002-of-00002.gguf", tmp_path / "joined.gguf")
    _, joined = llama_cpp.read(tmp_path / "joined.gguf")
    assert {name: data for name, (_, _, data) in joined.items()} == {
        name: each.tobytes() for name, each in tensors.items()
    }


def test_types_are_copied_from_a_gguf_on_the_hub_without_its_weights(hub, tmp_path):
    (local := tmp_path / "repository").mkdir()
    names = [f"blk.{n}.attn_q.weight" for n in range(2)]
    values = np.ones((16384, 256), np.float32)  # A small file would be fetched whole.
    kinds = [llama_cpp.Type.Q8_0, llama_cpp.Type.F16]
    blocks = [(kind, llama_cpp.gguf.quantize(values, kind)) for kind in kinds]
    llama_cpp.write(local / "tiny.gguf", {}, dict(zip(names, blocks)), split_max_tensors=1)
    hub.publish("org/gguf", read_tree(local))
    source = llama_cpp.write(tmp_path / "floats.gguf", {}, dict.fromkeys(names, values))
    step = "quantize: {scheme: gguf-q6_k, types: hf://org/gguf/tiny-00001-of-00002.gguf}"
    graftfs("export", source, tmp_path / "ours.gguf", "--step", step)
    _, ours = llama_cpp.read(tmp_path / "ours.gguf")
    assert [ours[name][2] for name in names] == [data.tobytes() for _, data in blocks]
    assert sum(request.sent for request in hub.take_requests()) < 200_000


def test_one_rank_is_refused_by_what_lies_beside_it_in_the_repository(hub, donor):
    shard = (donor / SHARDS[0]).read_bytes()
    names = ["tp/rank0.safetensors", "tp/rank1.safetensors", "rank0.safetensors"]
    hub.publish("org/ranks", dict.fromkeys(names, shard))
    assert "--allow one-rank" in refusal("ls", "hf://org/ranks/tp/rank0.safetensors")
    graftfs("ls", "hf://org/ranks/rank0.safetensors")
