"""The manual's Kubernetes set-up, imitated: two nodes get its variables, and their firewalls its ports."""

from contextlib import ExitStack

import pytest
from machines import DROP_IN, await_that, fail, ip, meet, ranks_in, succeed, whole
from manual import snippet

pytest_plugins = ["machines"]

SERVICE_ADDRESS = "10.0.0.100"


def variables_of(container, index):
    fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": index}
    variables = {}
    for each in container["env"]:
        if "value" in each:
            assert isinstance(each["value"], str), "Kubernetes takes only text"
            variables[each["name"]] = each["value"]
        elif "secretKeyRef" in each["valueFrom"]:
            variables[each["name"]] = "0123456789abcdef" * 4
        else:
            variables[each["name"]] = fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
    return variables


def ingress_only_on(ports):
    return f"""chain ingress {{ type filter hook input priority 0; policy drop; iif lo accept;
        ct state established accept; tcp dport {{ {ports} }} accept; }}"""


def test_the_indexed_job_joins_through_its_service_within_its_network_policy(start, nodes, tmp_path):
    yaml = pytest.importorskip("yaml", reason="PyYAML is not installed")
    manifest = snippet("guides/slurm-and-kubernetes", "kind: Job", "yaml").text
    found = {each["kind"]: each for each in yaml.safe_load_all(manifest)}
    job, service, policy = found["Job"], found["Service"], found["NetworkPolicy"]["spec"]
    pod, size = job["spec"]["template"], job["spec"]["completions"]
    (ingress,) = policy["ingress"]
    selectors = [each["podSelector"]["matchLabels"] for each in (policy, *ingress["from"])]
    assert all(each == pod["metadata"]["labels"] for each in (service["spec"]["selector"], *selectors))
    assert (job["spec"]["completionMode"], job["spec"]["parallelism"]) == ("Indexed", size)
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", pod["spec"]["subdomain"])
    ports = ", ".join(f"{each['port']}-{each.get('endPort', each['port'])}" for each in ingress["ports"])

    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 localhost\n")
    with_hosts = ["sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"', hosts]
    with ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.firewall(ingress_only_on(ports)))
        (container,) = pod["spec"]["containers"]
        pods = [
            start(*with_hosts, *meet(size), on=nodes[i], **variables_of(container, i)) for i in range(size)
        ]
        # A pod's name appears some time after the pod has started.
        await_that(lambda: all(node.listeners() for node in nodes))
        with hosts.open("a") as file:
            print("10.0.0.1", f"{job['metadata']['name']}-0.{service['metadata']['name']}", file=file)
        assert ranks_in(*pods) == whole(size)


@pytest.fixture
def service(nodes):
    """An address that passes port 29500 on to node 0, and drops all else, as a Service's cluster IP does."""
    chains = f"""chain service {{ type nat hook prerouting priority -100;
            ip daddr {SERVICE_ADDRESS} tcp dport 29500 dnat to 10.0.0.1; }};
        chain rest {{ type filter hook prerouting priority 0; ip daddr {SERVICE_ADDRESS} drop; }}"""
    route = [SERVICE_ADDRESS, "via", "10.0.0.1"]
    ip("-n", nodes[1].namespace, "route", "add", *route)
    with nodes[0].firewall(chains):
        yield {"MASTER_ADDR": SERVICE_ADDRESS, "MASTER_PORT": 29500}
    ip("-n", nodes[1].namespace, "route", "delete", *route)


def test_the_drop_in_joins_through_a_service_that_has_only_master_port(start, nodes, service):
    # Rank 1 listens on nothing, so it cannot have rank 0 dial back.
    succeed(
        start(*DROP_IN, 0, 2, "env://", **service),
        start(*DROP_IN, 1, 2, "env://", on=nodes[1], **service, TENSORCALL_DIAL_ONLY=1),
    )


def test_an_agent_is_told_how_to_join_through_such_a_service(start, nodes, service):
    def pod(rank, **variables):
        return start(*meet(2), on=nodes[rank], RANK=rank, WORLD_SIZE=2, **service, **variables)

    fail(pod(1, TENSORCALL_JOIN_TIMEOUT=0.5), "set TENSORCALL_RENDEZVOUS_PORT")
    advised = {"TENSORCALL_RENDEZVOUS_PORT": 29500, "TENSORCALL_NETWORK_INTERFACE": "eth0"}
    assert ranks_in(pod(0, **advised), pod(1, **advised, TENSORCALL_DIAL_ONLY=1)) == whole(2)
