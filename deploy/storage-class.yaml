# For claims whose storage is at a provider. Apply it in the home cluster. Copy it under other names to tell kinds of
# storage apart, and map each with the provider's --storage-class.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: farnode
provisioner: farnode.dev/provider
volumeBindingMode: WaitForFirstConsumer
# With Retain, deleting a claim leaves its data at the provider.
reclaimPolicy: Delete
# Keeps the scheduler from choosing a real node, which could never mount the volume.
allowedTopologies:
  - matchLabelExpressions:
      - key: type
        values: [virtual-kubelet]
