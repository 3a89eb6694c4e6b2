"""Whole searches, each run as a program by test_searches.py: `searches.py NAME FOLDER`."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ray  # before torchclinic on purpose
from ray import tune

import torchclinic as tc

FOLDER = Path(sys.argv[2])
STEPS = 6


def counter(config, data, stalls):
    """Counts to STEPS with a checkpoint each time. `stalls` says when to wait to be killed."""
    start = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = int(Path(folder, "step").read_text())
    node = ray.get_runtime_context().get_node_id()
    for step in range(start + 1, STEPS + 1):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            facts = {"step": step, "start": start, "node": node, "total": sum(data)}
            tune.report(facts, checkpoint=tune.Checkpoint.from_directory(folder))
        if step == 3 and stalls(config, node):
            (FOLDER / f"stalled-{config['n']}").touch()
            time.sleep(600)


def tuner(stalls, trials, **options):
    return tune.Tuner(
        tune.with_parameters(counter, data=[1, 2, 3], stalls=stalls),
        param_space={"n": tune.grid_search(list(range(trials)))},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(name="search", storage_path=str(FOLDER), **options),
    )


def write(results, **more):
    trials = {
        r.config["n"]: {k: r.metrics[k] for k in ("step", "start", "node", "total")}
        for r in results
    }
    found = {"trials": [trials[n] for n in sorted(trials)], "errors": results.num_errors, **more}
    (FOLDER / "found.json").write_text(json.dumps(found))


def doomed():
    def is_second(config, node):  # Tune does not promise to start trials in order
        (FOLDER / f"began-{config['n']}").touch()
        return len(list(FOLDER.glob("began-*"))) == 2

    with tc.tuning.cluster(num_cpus=1):
        tuner(is_second, 3).fit()


def resumed():
    trainable = tune.with_parameters(counter, data=[1, 2, 3], stalls=lambda *_: False)
    with tc.tuning.cluster(num_cpus=1):
        pass  # `trainable` must outlive a cluster, as when a notebook's cell is run again
    with tc.tuning.cluster(num_cpus=1):
        write(tune.Tuner.restore(str(FOLDER / "search"), trainable).fit())


def local():
    for name in ("early", "late"):
        (FOLDER / name).mkdir()
        (FOLDER / name / f"{name}_module.py").touch()

    def trial(config, file):
        import early_module
        import late_module

        return early_module, late_module

    sys.path.append(str(FOLDER / "early"))
    with tc.tuning.cluster(num_cpus=1):
        sys.path.append(str(FOLDER / "late"))
        wrapped = tune.with_parameters(trial, file="early/early_module.py")
        report = tc.tuning.preflight(wrapped, resources={"cpu": 2}, storage_path=FOLDER)
        write(tuner(lambda *_: False, 2).fit(), found={f.code: f.names for f in report.findings})


def two_nodes():
    # The three settings that keep Ray on loopback come from the test, in the environment.
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    try:
        head = nodes.add_node(num_cpus=1, include_dashboard=False)
        worker = nodes.add_node(num_cpus=1, include_dashboard=False)
        doomed_id, killed = worker.node_id, []

        class Killer(tune.Callback):
            def on_step_end(self, **info):
                if not killed and list(FOLDER.glob("stalled-*")):
                    killed.append(nodes.remove_node(worker, allow_graceful=False))

            def __reduce__(self):
                return tune.Callback, ()

        def stalls(config, node):
            while node != doomed_id and not list(FOLDER.glob("stalled-*")):
                time.sleep(0.1)  # or the head might finish every trial by itself
            return node == doomed_id

        os.environ["RAY_ADDRESS"] = nodes.address
        with tc.tuning.cluster():
            report = tc.tuning.preflight(counter, resources={"cpu": 2}, storage_path=FOLDER)
            retries = tune.FailureConfig(max_failures=3)
            results = tuner(stalls, 4, callbacks=[Killer()], failure_config=retries).fit()
        with tc.tuning.cluster(nodes.address):
            alive = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        write(
            results,
            both={node for r in results for node in r.metrics_dataframe["node"]}
            == {head.node_id, doomed_id},
            left_running=head.node_id in alive,
            found=[finding.code for finding in report.findings],
        )
    finally:
        nodes.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
