# Build the bento and create the secret, as docs/deploy.md shows. Then run: bentoml deploy -f deploy/bentocloud.yaml
name: tiffin
bento: tiffin-server-cuda:latest
access_authorization: true
secrets: [huggingface]
envs:
  - {name: HF_MODEL_ID, value: sentence-transformers/all-MiniLM-L6-v2}
services:
  Front:
    # Replicas share no disk, so a second would not find the first one's files, batches and stored responses.
    instance_type: cpu.4
    scaling: {min_replicas: 1, max_replicas: 1}
    envs:
      - {name: TIFFIN_FRONT_WORKERS, value: "4"}
  Model:
    instance_type: gpu.l4.1
    scaling: {min_replicas: 1, max_replicas: 8}
    config_overrides:
      traffic: {concurrency: 256}  # This is how many requests one replica should hold. See TIFFIN_MAX_BATCH_SIZE.
