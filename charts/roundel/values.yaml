# The operator's image. Every training pod also copies the agent out of it, so every node must be able to pull it.
image:
  repository: roundel-operator
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each job's token is derived from this key. Left empty, one is made at install and kept across upgrades.
# Set it if you render the chart with `helm template`, which cannot see the one in the cluster.
key: ""

resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi
nodeSelector: {}
tolerations: []
