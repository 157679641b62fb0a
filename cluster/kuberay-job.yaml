# One study on a cluster of its own, which is deleted afterwards. See docs/clusters.md.
# Replace each CHANGE-ME. The service account `unirank` must have access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: unirank
spec:
  entrypoint: unirank tune --model rankmixer --dataset demo --name first --storage s3://CHANGE-ME/unirank
  backoffLimit: 2  # a retry gets a new cluster, and resumes from the storage
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submitterPodTemplate:
    metadata:
      labels: {app: unirank}
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: &image CHANGE-ME/unirank:0.1.0  # built from cluster/Dockerfile
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {}
      template:
        metadata:
          labels: {app: unirank}
        spec:
          serviceAccountName: unirank
          containers:
            - name: head
              image: *image
              env: &environment
                - {name: AWS_REGION, value: us-west-2}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      # The job starts once all of these are ready. KubeRay replaces one that is lost.
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {app: unirank}
          spec:
            serviceAccountName: unirank
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *environment
                resources:
                  limits: {cpu: "7", memory: 56Gi, nvidia.com/gpu: "1"}
---
# The dashboard runs any job that it is sent, so only this job's pods and the operator may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: unirank
spec:
  podSelector:
    matchLabels: {app: unirank}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: unirank}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: CHANGE-ME}  # where KubeRay's operator runs
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
