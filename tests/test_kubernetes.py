"""The manifest goes to a real API server. No kubelet runs, so the test starts its containers."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support import started, wait_until
from tests.support.jobs import ROOT, free_port, succeeded

pytestmark = pytest.mark.kubernetes

BIN = ROOT / ".venv-kubernetes" / "bin"
MANIFEST = (ROOT / "examples" / "kubernetes.yaml").read_text()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    etcd = [BIN / "etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"]
    etcd += [f"--{name}-urls={store}" for name in ("listen-client", "advertise-client")]
    etcd += [f"--{name}-urls={peer}" for name in ("listen-peer", "initial-advertise-peer")]
    server = [BIN / "kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--cert-dir={folder}"]
    server += ["--endpoint-reconciler-type=none", f"--token-auth-file={folder}/tokens"]
    server += [f"--service-account-{name}-file={folder}/key" for name in ("key", "signing-key")]
    server += ["--service-account-issuer=test", "--service-cluster-ip-range=192.0.2.0/24"]

    def run(*arguments, input=""):
        way = f"--server=https://127.0.0.1:{port}", f"--token={token}", f"--cache-dir={folder}"
        argv = [
            BIN / "kubectl",
            *way,
            f"--certificate-authority={folder}/apiserver.crt",
            *arguments,
        ]
        return subprocess.run(argv, input=input, env={}, capture_output=True, text=True, timeout=60)

    with started(etcd, "", env={}), started(server, "", env={}) as api:
        wait_until(lambda: run("get", "namespace", "default").returncode == 0, 90, api.log)
        yield run


def test_the_api_server_refuses_a_misspelt_copy(kubectl):
    misspelt = MANIFEST.replace("averageValue:", "avarageValue:")
    done = kubectl("apply", "--dry-run=server", "-f", "-", input=misspelt)
    assert (done.returncode, "unknown field" in done.stderr) == (1, True)


def test_the_manifest_is_accepted_and_its_containers_train(kubectl, tmp_path):
    done = kubectl("apply", "--warnings-as-errors", "-o", "json", "-f", "-", input=MANIFEST)
    assert done.returncode == 0, done.stderr
    stored = {item["kind"]: item["spec"] for item in json.loads(done.stdout)["items"]}
    metrics_port = str(free_port())
    here = {"dsrun:5050": f"127.0.0.1:{free_port()}", "9400": metrics_port, "/work": str(tmp_path)}

    def container(kind):
        (spec,) = stored[kind]["template"]["spec"]["containers"]
        program, *arguments = [
            here.get(word, word) for word in spec["command"] + spec.get("args", [])
        ]
        values = {each["name"]: each.get("value", "a secret of this job") for each in spec["env"]}
        env = {**os.environ, **{name: here.get(value, value) for name, value in values.items()}}
        return {
            "argv": [Path(sys.executable).with_name(program), *arguments],
            "env": env,
            "cwd": ROOT,
        }

    scaling = stored["HorizontalPodAutoscaler"]
    with contextlib.ExitStack() as stack:
        for kind in ["StatefulSet"] + ["Deployment"] * scaling["minReplicas"]:
            stack.enter_context(started(path="", **container(kind)))
        assert "test accuracy" in succeeded(**container("Job"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = opener.open(f"http://127.0.0.1:{metrics_port}/metrics").read().decode()
    wanted = dict(line.rsplit(" ", 1) for line in page.splitlines())[
        scaling["metrics"][0]["external"]["metric"]["name"]
    ]
    assert scaling["minReplicas"] <= float(wanted) <= scaling["maxReplicas"]
