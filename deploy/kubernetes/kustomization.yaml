# Needs a Secret named graphreel with the keys `token` and `database`; see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: graphreel
labels:
  - pairs:
      app.kubernetes.io/name: graphreel
    includeSelectors: true
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - blobs.yaml
  - scaling.yaml
images:
  - name: graphreel
    newName: graphreel # where you pushed it
    newTag: 0.2.0
