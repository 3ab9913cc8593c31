"""Each platform's own tools read the files in deploy/, and the manual's code for SageMaker."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
import yaml
from bentoml._internal.bento import BentoStore
from bentoml._internal.cloud.bento import BentoAPI
from bentoml._internal.cloud.deployment import DeploymentAPI, DeploymentConfigParameters
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.utils.cattr import bentoml_cattr

from benchmarks.servers import ROOT
from tests.helpers.containers import only_bento
from tests.helpers.manual import blocks
from tests.helpers.other_clients import run_client
from tests.helpers.servers import get
from tiffin.config.settings import Settings

DEPLOY = ROOT / "deploy"
KUBERNETES_FILES = [DEPLOY / "kubernetes.yaml", *sorted(DEPLOY.glob("kubernetes/*/*.yaml"))]


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def require_valid(objects):
    """Checks against Kubernetes' own schemas, which do not cover kustomize's files or the Prometheus Operator's."""
    objects = [each for each in objects if each["kind"] not in ("Component", "PodMonitor")]
    script = """
        import json, os
        from kubernetes_validate import utils
        objects = json.loads(os.environ["OBJECTS"])
        versions = ("1.28", utils.latest_version())
        print(json.dumps([utils.validate(each, version, strict=True) for each in objects for version in versions]))
    """
    assert len(run_client(script, OBJECTS=json.dumps(objects))) == 2 * len(objects) > 0


@pytest.mark.slow
def test_each_kubernetes_file_passes_the_schemas():
    objects = [each for path in KUBERNETES_FILES for each in yaml.safe_load_all(path.read_text())]
    require_valid(objects)
    with pytest.raises(AssertionError, match="replica"):
        require_valid([objects[0] | {"spec": objects[0]["spec"] | {"replica": 2}}])


def test_the_plain_files_run_one_front():
    deployment = next(yaml.safe_load_all(KUBERNETES_FILES[0].read_text()))
    assert deployment["spec"].get("replicas", 1) == 1
    assert read("bentocloud.yaml")["services"]["Front"]["scaling"]["max_replicas"] == 1


def test_the_autoscaler_reads_a_metric_that_the_server_has(embedder):
    (metric,) = read("kubernetes/autoscaling/autoscaler.yaml")["spec"]["metrics"]
    (rule,) = read("kubernetes/prometheus-adapter.yaml")["rules"]["custom"]
    (scraped,) = read("kubernetes/autoscaling/monitor.yaml")["spec"]["podMetricsEndpoints"]
    name = metric["pods"]["metric"]["name"]
    assert rule["seriesQuery"].startswith(name + "{")
    assert f"# TYPE {name} gauge" in get(embedder, scraped["path"]).body.decode()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")
@pytest.mark.parametrize("gpu", [False, True])
def test_the_pods_that_scale_share_their_data(tmp_path, gpu):
    top = shutil.copytree(DEPLOY, tmp_path / "deploy") / "kustomization.yaml"
    text = top.read_text().replace("newName: tiffin", "newName: registry.example/ours")
    top.write_text(text.replace("# - kubernetes/gpu", "- kubernetes/gpu") if gpu else text)
    built = subprocess.run(["kubectl", "kustomize", top.parent], check=True, stdout=subprocess.PIPE).stdout
    objects = {each["kind"]: each for each in yaml.safe_load_all(built)}
    require_valid(objects.values())

    pod, claim = objects["Deployment"]["spec"]["template"]["spec"], objects["PersistentVolumeClaim"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    env, (mount,) = {each["name"]: each for each in container["env"]}, container["volumeMounts"]
    assert set(map(str.lower, env)) <= Settings.model_fields.keys()
    assert env["TIFFIN_DATA_DIR"]["value"].startswith(mount["mountPath"] + "/") and mount["name"] == volume["name"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    (scraped,) = objects["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert scraped["authorization"]["credentials"] == env["TIFFIN_API_KEY"]["valueFrom"]["secretKeyRef"]
    assert container["image"] == "registry.example/ours:" + ("cuda" if gpu else "cpu")
    assert container["resources"]["limits"].get("nvidia.com/gpu", 0) == gpu


@pytest.mark.slow
def test_bentoml_deploy_sends_all_of_the_file(tmp_path, monkeypatch):
    """Runs the command's two steps, with a client that records the call and a push that does nothing."""
    env = {**os.environ, "BENTOML_HOME": str(tmp_path), "BENTOML_DO_NOT_TRACK": "true"}
    subprocess.run([sys.executable, "-m", "deploy.build", "cuda"], cwd=ROOT, env=env, check=True)
    manifest = yaml.safe_load((only_bento(tmp_path, "tiffin-server-cuda") / "bento.yaml").read_text())
    for name in ("get", "push"):
        monkeypatch.setattr(BentoAPI, name, Mock())
    client = Mock()
    parameters = DeploymentConfigParameters(config_file=str(DEPLOY / "bentocloud.yaml"), cli=True)
    with BentoMLContainer.bento_store.patch(BentoStore(tmp_path / "bentos")):
        parameters.verify(_client=client)
        DeploymentAPI(client).create(parameters)

    sent = bentoml_cattr.unstructure(client.v2.create_deployment.call_args.kwargs["create_schema"])
    assert sent == read("bentocloud.yaml") | {"bento": f"tiffin-server-cuda:{manifest['version']}"}
    assert sent["services"].keys() == {each["name"] for each in manifest["services"]}
    variables = [each["name"] for owner in (sent, *sent["services"].values()) for each in owner.get("envs", ())]
    assert set(map(str.lower, variables)) <= Settings.model_fields.keys()


@pytest.mark.slow
def test_azures_sdk_reads_the_files_with_the_users_own_name():
    script = """
        import json, os
        from azure.ai.ml import load_online_deployment, load_online_endpoint
        os.chdir(os.environ["FOLDER"])
        endpoint = load_online_endpoint("endpoint.yaml", params_override=[{"name": "ours"}])
        deployment = load_online_deployment("deployment.yaml", params_override=[{"endpoint_name": "ours"}])
        route = deployment.environment.inference_config.scoring_route
        port = int(deployment.environment_variables["PORT"])
        print(json.dumps([endpoint.name, deployment.endpoint_name, route.path, route.port == port]))
    """
    assert run_client(script, FOLDER=str(DEPLOY / "azure")) == ["ours", "ours", "/score", True]
    assert "name" not in read("azure/endpoint.yaml") and "endpoint_name" not in read("azure/deployment.yaml")


@pytest.mark.slow
def test_the_manuals_code_runs_on_sagemakers_sdk(tmp_path):
    created = []

    class SageMaker(BaseHTTPRequestHandler):
        """Describes each resource with what it was created from."""

        def do_POST(self):
            action = self.headers["X-Amz-Target"].rpartition(".")[2]
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if action.startswith("Create"):
                created.append((action.removeprefix("Create"), body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(created[-1][1]).encode())

    code = "\n".join(text for language, text in blocks("docs/deploy.md") if language == "python")
    names = "IMAGE, ROLE = 'an-image', 'arn:aws:iam::123456789012:role/a-role'"
    aws = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}
    aws |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false", "HOME": str(tmp_path)}
    with ThreadingHTTPServer(("127.0.0.1", 0), SageMaker) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        run_client(f"{names}\n{code}\nprint(0)", AWS_ENDPOINT_URL=f"http://127.0.0.1:{api.server_port}", **aws)
        api.shutdown()

    assert [kind for kind, _ in created] == ["Model", "EndpointConfig", "Endpoint", "Model", "TransformJob"]
    env, job = created[0][1]["PrimaryContainer"]["Environment"], created[-1][1]
    # An endpoint's call has 60 s, and SIGKILL follows SIGTERM after 30 s.
    assert float(env["TIFFIN_REQUEST_TIMEOUT"]) < 60 and float(env["GRACEFUL_TIMEOUT"]) < 30
    source, output = job["TransformInput"], job["TransformOutput"]
    assert job["DataProcessing"]["JoinSource"] == "Input"
    assert (source["ContentType"], source["SplitType"]) == (output["Accept"], output["AssembleWith"])
