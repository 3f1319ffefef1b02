# Required: where you pushed the image of deploy/Dockerfile, with its tag.
image: ""
imagePullSecrets: []

coordinator:
  # False at a site, which installs only its workers.
  enabled: true
  # An existing Secret with the broker's URL. The RabbitMQ cluster operator makes one:
  # {name: CLUSTER-default-user, key: connection_string}
  brokerSecret: {name: "", key: url}
  # Broker users who see and manage everybody's runs.
  admins: []
  # Private sites that runs may use, beside those from `fedq site add`.
  sites: []
  # It needs hard links, and outlives `helm uninstall`.
  storage:
    size: "" # 50Gi by default
    className: ""
  # A claim to use instead of that storage.
  existingClaim: ""

  # The workers have these keys too.
  image: ""
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # Any other option, such as {name: FEDQ_BLOB_STORE, value: "s3://bucket"}.
  env: []
  # For example, for a private CA that the broker's URL names.
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  # `nvidia` where that is not the default runtime, as on k3s.
  runtimeClassName: ""
  # On OpenShift, which chooses the ids, set this to null. It takes any key of a pod's
  # securityContext, such as supplementalGroups for the group that owns the data.
  podSecurityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  enabled: true
  # An existing Secret with the file from `fedq site add`, for the pool or a private site.
  siteSecret: {name: "", key: site.toml}
  # Or one with a URL. With both, this takes the place of the file's `broker`.
  brokerSecret: {name: "", key: url}
  # A private site's existing claims. Its file sees them as the folders `data` and `state`.
  dataClaim: ""
  stateClaim: ""
  # 2 by default. Leave it out with autoscaling.
  replicas: null
  # NVIDIA GPUs for each pod, which runs a worker on each.
  gpus: 0
  # How long a stopping worker may go on with its task before it hands the task back.
  graceSeconds: 25
  # Needs KEDA.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 10
    # Waiting plus running. Use 1 where a client trains for minutes. Short rounds are cut into
    # 4 tasks for each worker, so there a lower number makes each new worker call for more.
    tasksPerWorker: 4
    # The `behavior` of a HorizontalPodAutoscaler. Kubernetes may remove a busy pod in place of
    # an idle one. {scaleDown: {selectPolicy: Disabled}} leaves only KEDA's step to zero.
    behavior: {}
    # By default the pool's, on this release's coordinator.
    backlogUrl: ""

  image: ""
  # Unless these name ephemeral-storage, each of a pod's workers asks for its cache plus 1Gi.
  resources:
    requests: {cpu: "1", memory: 2Gi}
  env: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  runtimeClassName: ""
  podSecurityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Leave this alone. It tells the templates which chart's defaults an upgrade has reused.
defaultsVersion: 2
