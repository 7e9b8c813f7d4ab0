# A Job that fills the cluster's own nodes first, and runs the rest in the remote cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: overflow
spec:
  completions: 3
  parallelism: 3
  # A pod that is evicted remotely, or handed back, does not count as a failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      tolerations:
        - key: virtual-kubelet.io/provider
          operator: Exists
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - key: node.kubernetes.io/farnode-cluster
                    operator: DoesNotExist
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, 'echo "$POD ran on $NODE"']
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: "1"}
