apiVersion: v2
name: farnode
description: Virtual Kubernetes nodes, as gRPC microservices
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
