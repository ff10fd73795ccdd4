"""Each platform's environment, with the dispatcher on a, workers on b and d, and a trainer on c."""

import json

from tests.cluster.hosts import PYTHONS

KEY = {"DSRUN_KEY": "a secret of this job"}
SERVE = [PYTHONS["openmpi"], "-m", "dsrun", "serve"]


def pods(cluster):
    machines = {"dataset_worker": {}, "dataset_dispatcher": {}, "num_dataset_workers": 2}
    job = {"JOB_NAME": "job", "MACHINES_CONFIG": json.dumps(machines)}
    roles = {"a": "datasetdispatcher-0", "b": "datasetworker-0", "d": "datasetworker-1"}
    for name, role in roles.items():
        cluster.add_name(f"job-{role}", getattr(cluster, name))
    return {
        name: {**job, "SPEC_TYPE": role.partition("-")[0], "MY_POD_NAME": f"job-{role}"}
        for name, role in {**roles, "c": "chief-0"}.items()
    }


def slurm(cluster):
    nodes = {"a": "node01", "b": "node09", "d": "node10", "c": "gpu1"}
    roles = {"a": "datasetdispatcher", "b": "datasetworker", "d": "datasetworker", "c": "chief"}
    job = {"HAS_READERS": "True", "SLURM_JOB_NODELIST_HET_GROUP_0": "node01"}
    job["SLURM_JOB_NODELIST_HET_GROUP_1"] = "node[09-10]"
    for name, node in nodes.items():
        cluster.add_name(node, getattr(cluster, name))
    return {
        name: {**job, "TASK_TYPE": roles[name], "SLURMD_NODENAME": nodes[name]} for name in nodes
    }


def tf_config(_):
    # To a itself its name means loopback, and to b its own name means nothing.
    places = {"chief": ["c:2222"], "dispatcher": ["a:5000"], "data_worker": ["b:5001", "d:5001"]}
    tasks = {"a": ("dispatcher", 0), "b": ("data_worker", 0), "d": ("data_worker", 1)}
    return {
        name: {"TF_CONFIG": json.dumps({"cluster": places, "task": {"type": role, "index": index}})}
        for name, (role, index) in {**tasks, "c": ("chief", 0)}.items()
    }
