# This KubeRay job runs one sweep on up to four GPU pods. It needs KubeRay 1.5.1 or later, and has never been run.
# docs/cluster.md says how to use it.
apiVersion: v1
kind: ConfigMap
metadata: {name: ordsweep-sweep}
data:
  sweep.yaml: |
    name: first-sweep
    datasets:
      eyes: {format: synthetic}
    architectures: [resnet18]
    methods: [nominal, obd]
    splits: {count: 4}
    resources: {gpus: 1, max_concurrent: 4}  # ordsweep cannot see pods that have not started, so it needs both.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: ordsweep-home}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: ordsweep}
spec:
  entrypoint: ordsweep run /sweep/sweep.yaml --address auto
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # This must be the version of Ray in your image.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # This keeps trials off the head pod.
      template:
        spec:
          securityContext: {fsGroup: 100}  # This lets the user of Ray's images write to the volume.
          containers:
            - name: head
              image: &image registry.example.org/ordsweep:1  # Name your own image, which has ordsweep installed.
              env:
                - {name: ORDSWEEP_HOME, value: /study}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: home, mountPath: /study}
                - {name: sweep, mountPath: /sweep}
          volumes:
            - {name: home, persistentVolumeClaim: {claimName: ordsweep-home}}
            - {name: sweep, configMap: {name: ordsweep-sweep}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
