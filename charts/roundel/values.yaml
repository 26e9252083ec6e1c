# The operator's image. Every training pod also copies the agent out of it, so every node must be able to pull it.
image:
  repository: roundel-operator
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
# Training pods get these too, so a Secret of each name must be in each job's namespace.
imagePullSecrets: []
# Or the operator copies them there, for each job's life. Whoever can read Secrets there can then read these.
copyImagePullSecrets: false

# One leads, and the others stand by.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

# Empty for all namespaces. With one, the operator gets no rights outside it and its own.
watchNamespace: ""
# The CRD, and the roles that let a namespace's viewers and editors see and edit jobs. With several releases in one
# cluster, leave this on for one of them.
clusterResources: true

# The init container that installs the agent asks for the trainer's CPU and memory, or for these if it names none.
agentResources:
  requests: {cpu: 100m, memory: 32Mi}
  limits: {cpu: 100m, memory: 32Mi}

# Added to every job, unless its template has an entry of the same name.
jobDefaults:
  env: [] # Such as NCCL_IB_HCA.
  limits: {} # Devices, such as rdma/ib: 1.
  volumes: []
  volumeMounts: []
  tolerations: []
  nodeSelector: {}
  annotations: {}

# For namespaces that deny egress by default. Each job's NetworkPolicy then allows its own pods, DNS and these rules.
# In any other namespace, it also denies the rest.
egress:
  enabled: false
  rules: []

# Scheduler names that run scheduler-plugins' coscheduling. A job that names one gets a PodGroup.
coschedulers: [scheduler-plugins-scheduler]
