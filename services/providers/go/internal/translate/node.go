package translate

import (
	"maps"

	corev1 "k8s.io/api/core/v1"

	pb "farnode.dev/provider/providerv1"
)

// Providers commonly set these labels. They are dropped, since farnode sets them itself and would warn of each.
var farnodesLabels = []string{
	"type",
	"kubernetes.io/role",
	"node-role.kubernetes.io/agent",
	"kubernetes.io/hostname",
	"kubernetes.io/os",
	"kubernetes.io/arch",
	"beta.kubernetes.io/os",
	"node.kubernetes.io/exclude-from-external-load-balancers",
	"alpha.service-controller.kubernetes.io/exclude-balancer",
}

// Node converts a node to an offer.
func Node(from *corev1.Node) *pb.Node {
	info := from.Status.NodeInfo
	to := &pb.Node{
		Name:        from.Name,
		ProviderId:  from.Spec.ProviderID,
		Capacity:    quantities(from.Status.Capacity),
		Allocatable: quantities(from.Status.Allocatable),
		Labels:      maps.Clone(from.Labels),
		Annotations: maps.Clone(from.Annotations),
		KubeletPort: uint32(max(from.Status.DaemonEndpoints.KubeletEndpoint.Port, 0)),
		SystemInfo: &pb.SystemInfo{
			OperatingSystem:         info.OperatingSystem,
			Architecture:            info.Architecture,
			KernelVersion:           info.KernelVersion,
			OsImage:                 info.OSImage,
			ContainerRuntimeVersion: info.ContainerRuntimeVersion,
			MachineId:               info.MachineID,
			SystemUuid:              info.SystemUUID,
			BootId:                  info.BootID,
		},
	}
	for _, key := range farnodesLabels {
		delete(to.Labels, key)
	}
	for _, taint := range from.Spec.Taints {
		if taint.Key != "virtual-kubelet.io/provider" {
			to.Taints = append(to.Taints, &pb.Taint{Key: taint.Key, Value: taint.Value, Effect: string(taint.Effect)})
		}
	}
	for _, address := range from.Status.Addresses {
		if address.Address != "" {
			to.Addresses = append(to.Addresses, &pb.NodeAddress{Type: string(address.Type), Address: address.Address})
		}
	}
	for _, condition := range from.Status.Conditions {
		// One that was never filled in gets farnode's default, but a node is not Ready until its provider says so.
		if condition.Status == "" && condition.Type != corev1.NodeReady {
			continue
		}
		converted := &pb.NodeCondition{Type: string(condition.Type), Reason: Text(condition.Reason), Message: Text(condition.Message)}
		switch condition.Status {
		case corev1.ConditionTrue:
			converted.Status = pb.ConditionStatus_CONDITION_STATUS_TRUE
		case corev1.ConditionFalse:
			converted.Status = pb.ConditionStatus_CONDITION_STATUS_FALSE
		}
		to.Conditions = append(to.Conditions, converted)
	}
	return to
}

func quantities(from corev1.ResourceList) map[string]string {
	to := map[string]string{}
	for name, amount := range from {
		to[string(name)] = amount.String()
	}
	return to
}
