import psutil
import pytest

from featurestore.util import host

MB = 10**6


def version_2(limit, usage, cached=0):
    stat = f"anon {usage - 2 * cached}\nactive_file {cached}\ninactive_file {cached}\n"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": stat}


def version_1(limit, usage, cached=0):
    stat = f"active_file 0\ninactive_file 0\ntotal_active_file {cached}\ntotal_inactive_file {cached}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


@pytest.mark.parametrize(
    ("memberships", "groups", "room"),
    [
        pytest.param("0::/", {"": version_2(100 * MB, 60 * MB, 5 * MB)}, 50 * MB, id="container"),
        pytest.param(
            "0::/slurm/job_1/step_0",
            {"slurm/job_1/step_0": version_2("max", MB), "slurm/job_1": version_2(80 * MB, 30 * MB)},
            50 * MB,
            id="a limit on the job",
        ),
        pytest.param(
            "5:cpu,cpuacct:/docker/a:b\n4:memory:/docker/a:b\n0::/",
            {"memory": version_1(100 * MB, 60 * MB, 5 * MB)},
            50 * MB,
            id="a container that is told the host's path",
        ),
        pytest.param("0::/", {"": version_2(10 * MB, 11 * MB)}, 0, id="past the limit"),
        pytest.param("0::/user", {"user": version_2("max", MB)}, 900 * MB, id="no limit"),
        pytest.param("4:memory:/", {"memory": version_1(2**63 - 4096, MB)}, 900 * MB, id="no limit in version 1"),
        pytest.param(None, {}, 900 * MB, id="not Linux"),
    ],
)
def test_available_memory_keeps_within_control_groups(tmp_path, monkeypatch, memberships, groups, room):
    machine = psutil.virtual_memory()._replace(available=900 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host, "CGROUPS", tmp_path / "groups")
    if memberships:
        host.MEMBERSHIPS.write_text(memberships + "\n")
    for folder, files in groups.items():
        (host.CGROUPS / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (host.CGROUPS / folder / name).write_text(str(content).strip() + "\n")
    assert host.available_memory() == room
