import pytest
from harness import Lab
from harness.kubernetes import Installation, Kubernetes
from tenant import Tenant


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("kubernetes")) as lab, Kubernetes(lab) as cluster:
        installed = Installation(cluster, "--agent-grace", "20s")
        cluster.install_crds("JobSet", "LeaderWorkerSet")
        for node in ["node-1", "node-2"]:
            installed.agent(node, installed.node_token(node)).process.wait_to_say("attached")
        yield installed
        log = installed.coordinator.process.stderr
        print(log[-6000:])
        assert "panicked at" not in log and "forbidden" not in log


@pytest.fixture
def team(installed, lab):
    return Tenant(installed, lab)
