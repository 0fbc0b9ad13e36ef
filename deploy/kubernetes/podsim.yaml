# A v5e-32 on four Ray nodes of eight chips. It needs the KubeRay operator, the image of
# deploy/Dockerfile as podsim:0.1.0, and a token for Ray. docs/deploying.md has the commands.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: podsim-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: podsim
spec:
  headGroupSpec:
    # The head is not ready while its controller waits to be started again, and the workers that
    # the controller waits for must reach it meanwhile.
    headService:
      spec:
        publishNotReadyAddresses: true
    rayStartParams:
      include-dashboard: "false"
      resources: '"{\"chip\": 8}"'
    template:
      metadata:
        labels:
          app.kubernetes.io/component: podsim-controller
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/scheme: https
          prometheus.io/port: "9464"
      spec:
        # Ray finds the controller's node by looking for a raylet among the processes that it sees.
        shareProcessNamespace: true
        terminationGracePeriodSeconds: &time-for-a-checkpoint 630 # A save may take 600.
        securityContext:
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch # Or each start would open the jobs to the group.
        containers:
          - name: ray-head
            image: podsim:0.1.0
            env: &ray-environment
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: podsim-ray, key: token}
            resources: &node-resources
              requests: {cpu: "2", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            # KubeRay's own probes need Ray's dashboard, which the image leaves out.
            readinessProbe: &raylet-probe
              exec:
                command: [bash, -c, "grep -qx raylet /proc/[0-9]*/comm"]
              initialDelaySeconds: 10
            livenessProbe: &patient-raylet-probe
              <<: *raylet-probe
              failureThreshold: 12
            # Every container gets SIGTERM at once, and the last checkpoint is read from the chips.
            lifecycle: &outlast-the-chips
              preStop:
                exec:
                  command:
                    - bash
                    - -c
                    - while grep -qsx ray::ChipServer /proc/[0-9]*/comm; do sleep 1; done
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
          # It reaches the node through the sockets in /tmp/ray. Until every worker has joined, it
          # exits for want of chips, and Kubernetes starts it again.
          - name: controller
            image: podsim:0.1.0
            command:
              - podsim
              - up
              - --foreground
              - --slice=v5e-32
              - --ray-address=127.0.0.1:6379
              - --state-dir=/state/pod # The volume itself belongs to root.
              - --host=0.0.0.0
              - --port=8470
            env: *ray-environment
            ports:
              - {name: pod, containerPort: 8470}
              - {name: pod-metrics, containerPort: 9464}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 4Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
              - {name: state, mountPath: /state}
        volumes:
          - {name: ray, emptyDir: {}}
          - name: state
            persistentVolumeClaim: {claimName: podsim-state}
  workerGroupSpecs:
    - groupName: chips
      replicas: 3
      minReplicas: 3
      maxReplicas: 3
      rayStartParams:
        resources: '"{\"chip\": 8}"'
      template:
        spec:
          terminationGracePeriodSeconds: *time-for-a-checkpoint
          containers:
            - name: ray-worker
              image: podsim:0.1.0
              env: *ray-environment
              resources: *node-resources
              readinessProbe: *raylet-probe
              livenessProbe: *patient-raylet-probe
              lifecycle: *outlast-the-chips
---
apiVersion: v1
kind: Service
metadata:
  name: podsim
spec:
  selector:
    app.kubernetes.io/component: podsim-controller
  ports:
    - {name: pod, port: 8470}
    - {name: metrics, port: 9464}
