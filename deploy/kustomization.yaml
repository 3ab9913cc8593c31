# Run: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kubernetes.yaml]
components:
  - kubernetes/autoscaling
  # - kubernetes/gpu
images:
  - {name: tiffin, newName: tiffin}  # Set newName to the name that you pushed the image under, without its tag.
