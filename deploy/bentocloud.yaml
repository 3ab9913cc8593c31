# bentoml deploy -f deploy/bentocloud.yaml, after the two steps in docs/deploy.md.
name: tiffin
bento: tiffin-server-cuda:latest
access_authorization: true
secrets: [huggingface]
envs:
  - {name: HF_MODEL_ID, value: sentence-transformers/all-MiniLM-L6-v2}
  # A call for each request, so that the model's autoscaler sees the demand.
  - {name: TIFFIN_MERGE_CALLS, value: "0"}
services:
  Front:
    instance_type: cpu.2
    scaling: {min_replicas: 1, max_replicas: 4}
    config_overrides:
      traffic: {concurrency: 512}
  Model:
    instance_type: gpu.t4.1
    scaling: {min_replicas: 1, max_replicas: 8}
    config_overrides:
      traffic: {concurrency: 64}  # TIFFIN_MAX_BATCH_SIZE
