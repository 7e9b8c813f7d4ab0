# What `farnode provider cluster` needs in the remote cluster. Apply it there.
apiVersion: v1
kind: Namespace
metadata:
  name: farnode-remote
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: farnode-provider
  namespace: farnode-remote
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: farnode-provider
rules:
  - apiGroups: [""]
    resources: [nodes, events]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps, secrets, serviceaccounts, services]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, update, patch, delete]
  # Each of the rest can be left out, along with its kubectl command.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/exec, pods/attach, pods/portforward]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/ephemeralcontainers, pods/resize]
    verbs: [patch]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
  # The first is only for a remote that has no metrics API, and the second only for the counts of probes.
  - apiGroups: [""]
    resources: [nodes/stats, nodes/metrics]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: farnode-provider
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: farnode-provider
subjects:
  - kind: ServiceAccount
    name: farnode-provider
    namespace: farnode-remote
