# This has not run on a cluster. It is a fleet (docs/fleet.md) for the KubeRay operator, 1.1 or later.
#   kubectl exec HEAD_POD -c scheduler -- tidewise fleet submit --workers 4 -- tidewise train deepfm clicks.csv --out model
# Each worker's first process is `tidewise fleet join`, so the SIGTERM of an eviction is a notice.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tidewise-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidewise-fleet
data:
  fleet.toml: |
    ray = "tidewise-head-svc:6379"

    [pools]
    own = { kind = "dedicated" }
    spot = { kind = "preemptible" }
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tidewise
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext: {fsGroup: 1000}
        containers:
          - name: head
            image: tidewise:ray
            command: [bash, -c, "ulimit -n 65536; $KUBERAY_GEN_RAY_START_CMD"]
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
          - name: scheduler # it reaches Ray through the head's sockets, in /tmp/ray
            image: tidewise:ray
            command: [tidewise]
            args: [fleet, schedule]
            env:
              - {name: TIDEWISE_FLEET, value: /data/fleet}
            resources:
              limits: {cpu: "1", memory: 1Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
              - {name: data, mountPath: /data}
              - {name: fleet, mountPath: /data/fleet/fleet.toml, subPath: fleet.toml}
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: data, persistentVolumeClaim: {claimName: tidewise-data}}
          - {name: fleet, configMap: {name: tidewise-fleet}}
  workerGroupSpecs:
    - groupName: own
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          terminationGracePeriodSeconds: 35
          containers:
            - name: node
              image: tidewise:ray
              command: [tidewise]
              args: [fleet, join, "tidewise-head-svc:6379", --pool, own, --cores, "4"]
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: tidewise-data}}
    - groupName: spot
      replicas: 4
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {}
      template:
        spec:
          # Use your cloud's own label and taint for its spot machines.
          nodeSelector: {capacity-type: spot}
          tolerations:
            - {key: capacity-type, value: spot, effect: NoSchedule}
          securityContext: {fsGroup: 1000}
          terminationGracePeriodSeconds: 35
          containers:
            - name: node
              image: tidewise:ray
              command: [tidewise]
              args: [fleet, join, "tidewise-head-svc:6379", --pool, spot, --cores, "4"]
              resources:
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: tidewise-data}}
