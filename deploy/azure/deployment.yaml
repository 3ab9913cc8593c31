# Pass the endpoint's name with --endpoint-name.
name: blue
model: azureml:my-model@latest  # For a model from the Hub, remove this line and set HF_MODEL_ID.
environment:
  image: tiffin:cpu  # Set this to the name that you pushed the image under.
  inference_config:
    liveness_route: {port: 5001, path: /livez}
    readiness_route: {port: 5001, path: /health}
    scoring_route: {port: 5001, path: /score}
environment_variables:
  PORT: "5001"
instance_type: Standard_F4s_v2
instance_count: 1
request_settings:
  max_concurrent_requests_per_instance: 64  # Azure's default of 1 leaves nothing to batch.
  request_timeout_ms: 60000
readiness_probe:
  period: 10
  failure_threshold: 90  # This allows 15 minutes for the model to load.
