# Run ./generate after a change to the protos.
version: v2
managed:
  enabled: true
  override:
    - file_option: go_package
      path: farnode/provider/v1
      value: farnode.dev/provider/providerv1
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: module=farnode.dev/provider
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
    opt: module=farnode.dev/provider
