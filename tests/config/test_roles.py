import json

import pytest

from dsrun import ConfigError
from dsrun.agent.role_main import run_role
from dsrun.config import roles
from dsrun.config.roles import PlatformLayout
from dsrun.config.service_options import ServiceOptions

PODS = {
    "JOB_NAME": "my-job",
    "MACHINES_CONFIG": json.dumps({"dataset_worker": {"cpu": 4}, "num_dataset_workers": 3}),
    "MY_POD_NAME": "my-job-datasetworker-2",
}
SLURM = {
    "HAS_READERS": "True",
    "SLURM_JOB_NODELIST_HET_GROUP_0": "gpu[08-09]",
    "SLURM_JOB_NODELIST_HET_GROUP_1": "cpu[1-3,7]",
    "SLURMD_NODENAME": "cpu7",
}
POD_DISPATCHER = ("my-job-datasetdispatcher-0", 5050)


def tf_config(task, index=0, names=("dispatcher", "data_worker"), **cluster):
    cluster = {names[0]: ["d:1"], names[1]: ["w:2", "[::1]:3"], "worker": ["t:4"], **cluster}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": task, "index": index}})}


@pytest.mark.parametrize(
    ("environ", "layout"),
    [
        ({}, None),
        ({"SPEC_TYPE": "chief"}, None),
        ({"SPEC_TYPE": "chief", "MACHINES_CONFIG": '{"dataset_worker": null}', **SLURM}, None),
        ({"SPEC_TYPE": "chief", **PODS}, PlatformLayout("pods", POD_DISPATCHER, 3, None)),
        (
            {"SPEC_TYPE": "datasetdispatcher\r\n", **PODS},
            PlatformLayout("pods", POD_DISPATCHER, 3, "dispatcher"),
        ),
        (
            {"SPEC_TYPE": "datasetworker", **PODS, **SLURM},
            PlatformLayout(
                "pods", POD_DISPATCHER, 3, "worker", ("my-job-datasetworker-2", 5050), 2
            ),
        ),
        ({**SLURM, "HAS_READERS": "False"}, None),
        ({**SLURM, **tf_config("dispatcher")}, PlatformLayout("slurm", ("gpu08", 5051), 4, None)),
        (
            {**SLURM, "TASK_TYPE": "datasetworker"},
            PlatformLayout("slurm", ("gpu08", 5051), 4, "worker", ("cpu7", 5051)),
        ),
        (
            {**SLURM, "TASK_TYPE": "datasetworker", "SLURM_LOCALID": "2"},
            PlatformLayout("slurm", ("gpu08", 5051), 4, "worker", ("cpu7", 5053)),
        ),
        (
            {"DSRUN_DISPATCHER": "d", **tf_config("worker")},
            PlatformLayout("DSRUN_DISPATCHER", ("d", 5050), 1, None),
        ),
        (
            {"DSRUN_DISPATCHER": "[::1]:7\n", "DSRUN_ROLE": "Worker"},
            PlatformLayout("DSRUN_DISPATCHER", ("::1", 7), 1, "worker"),
        ),
        ({"TF_CONFIG": '{"cluster": {"worker": ["t:4"]}}'}, None),
        (tf_config("worker"), PlatformLayout("TF_CONFIG", ("d", 1), 2, None)),
        (
            tf_config("data_worker", 1),
            PlatformLayout("TF_CONFIG", ("d", 1), 2, "worker", ("::1", 3), 1),
        ),
        (
            tf_config("datasetdispatcher", names=("datasetdispatcher", "datasetworker")),
            PlatformLayout("TF_CONFIG", ("d", 1), 2, "dispatcher"),
        ),
    ],
)
def test_layouts(environ, layout):
    assert roles.from_environment(environ) == layout


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"SPEC_TYPE": "x", "MACHINES_CONFIG": "{"}, "MACHINES_CONFIG is not valid JSON"),
        ({"SPEC_TYPE": "x", **PODS, "JOB_NAME": ""}, "JOB_NAME must be set"),
        ({"SPEC_TYPE": "x", **PODS, "MACHINES_CONFIG": '{"dataset_worker": 1}'}, "num_dataset_w"),
        ({"SPEC_TYPE": "datasetworker", **PODS, "MY_POD_NAME": "pod-x7"}, "field of MY_POD_NAME"),
        ({"HAS_READERS": "True"}, "SLURM_JOB_NODELIST_HET_GROUP_0 must be set"),
        ({"TF_CONFIG": "[]"}, "must be a JSON object"),
        (tf_config("worker", dispatcher=["no port"]), "TF_CONFIG must look like"),
        (tf_config("worker", data_worker=[]), "at least one data_worker"),
        (tf_config("data_worker", 2), "is 2, but it lists 2"),
    ],
)
def test_wrong_environments(environ, message):
    with pytest.raises(ConfigError, match=message):
        roles.from_environment(environ)


def test_serving_needs_a_role_and_a_key_or_a_network(monkeypatch):
    from dsrun import dds

    assert dds.maybe_start_dataset_service() is None
    with pytest.raises(ConfigError, match="no role"):
        run_role(ServiceOptions())
    monkeypatch.setenv("TF_CONFIG", tf_config("dispatcher")["TF_CONFIG"])
    with pytest.raises(ConfigError, match=r"DSRUN_KEY.*--allow"):
        run_role(ServiceOptions())


@pytest.mark.parametrize(
    ("address", "role"), [("d:x", "worker"), ("d:0", "worker"), (":1", "worker"), ("d", "chief")]
)
def test_dsruns_own_variables_are_checked(address, role):
    with pytest.raises(ConfigError, match=r"DSRUN_(DISPATCHER|ROLE) must be"):
        roles.from_environment({"DSRUN_DISPATCHER": address, "DSRUN_ROLE": role})
