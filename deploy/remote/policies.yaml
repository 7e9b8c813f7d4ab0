# What `farnode provider cluster` needs in the remote cluster, besides rbac.yaml, for the
# NetworkPolicyControllers and PDBControllers of sync's --enable-controllers. Apply it there.
# Each rule can be left out, along with its controller.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: farnode-provider-policies
rules:
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: farnode-provider-policies
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: farnode-provider-policies
subjects:
  - kind: ServiceAccount
    name: farnode-provider
    namespace: farnode-remote
